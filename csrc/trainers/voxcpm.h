// VoxCPM's own LoRA format: lora_config.json, and T.lora_A and T.lora_B for each base tensor T.weight.
//
// The checks are the ten that vllm-omni makes before it merges, in its order.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/opened.h"

namespace lorabake::trainers {

ResolvedAdapter resolve_voxcpm(const OpenedAdapter& adapter, const ModelTargets& model);

}  // namespace lorabake::trainers
