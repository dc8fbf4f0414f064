// Whether a patch fits its target, and whether the target fits the stored tensor.
#pragma once

#include "adapter/model_tensor.h"
#include "layout/layout.h"

namespace lorabake {

// The target as the patch must see it: itself, or, where it is one whole tensor, that tensor as a stack of experts or
// grown. `stored` is its first placement's tensor. Throws, naming both shapes, if there is no such view.
Target match_target(const Patch& patch, const Target& target, const ModelTensor& stored);

// Throws unless the placements lie inside tensors that can be changed, and are in proportion to them. `stored` has each
// one's tensor.
void check_placements(const Target& target, const std::vector<const ModelTensor*>& stored);

// Throws if the patch, multiplied out, would be out of all proportion to its file and its weight.
void check_expansion(const Patch& patch, const ModuleShape& shape);

// Whether changing one of the patch's tensors takes the weights of another.
bool spans_tensors(const BoundPatch& bound);

}  // namespace lorabake
