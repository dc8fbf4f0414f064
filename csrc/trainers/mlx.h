// MLX's adapters: M.lora_a and M.lora_b, DoRA's M.m, or whole parameters. `scale` is the whole factor.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/modules.h"
#include "trainers/opened.h"

namespace lorabake::trainers {

// With PEFT's names and orientation.
Layers mlx_layers(const OpenedAdapter& adapter, const ModelTargets& model);
ResolvedAdapter resolve_mlx(const OpenedAdapter& adapter, const ModelTargets& model);
std::string why_mlx_needs_model(const OpenedAdapter& adapter, const ResolvedAdapter& resolved);

}  // namespace lorabake::trainers
