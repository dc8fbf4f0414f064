// Adapters as PEFT saves them: adapter_config.json beside tensors that hold no scale.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/modules.h"
#include "trainers/opened.h"

namespace lorabake::trainers {

// With the weights of its side files.
Layers peft_layers(const OpenedAdapter& adapter);
ResolvedAdapter resolve_peft(const OpenedAdapter& adapter, const ModelTargets& model);
std::string why_peft_needs_model(const OpenedAdapter& adapter, const ResolvedAdapter& resolved);

}  // namespace lorabake::trainers
