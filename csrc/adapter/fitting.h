// Whether a patch fits its target, and whether the target fits the stored tensor.
#pragma once

#include "adapter/lora_model.h"

namespace lorabake {

// The target as the patch must see it: itself, or, where it is one whole tensor, that tensor as a stack of experts or
// grown. `stored` is its first placement's tensor. Throws, naming both shapes, if there is no such view.
Target fit(const Patch& patch, const Target& target, const ModelTensor& stored);

// Throws unless the placement lies inside a tensor that can be changed.
void check_placement(const Placement& placement, const ModelTensor& stored);

bool spans_tensors(const BoundPatch& bound);

}  // namespace lorabake
