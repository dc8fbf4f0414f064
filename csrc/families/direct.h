// What every model answers to: its tensors' own names, with or without the wrappers that trainers put around it.
#pragma once

#include "families/targets.h"
#include "models/view.h"

namespace lorabake::families {

// Where transformers keeps a model's trunk. A checkpoint or an adapter may have any of these, or none. Longest first.
const Names& trunk_roots();
// The name without the first of them that begins it.
std::string without_root(const std::string& name);
// Each root, without PEFT's prefix and with it.
Names wrapped(const Names& roots);

// Each stored tensor as it is, under its own name.
Parameters own_parameters(const ModelView& view);
// The whole model as one component, which adapters may address below any of `roots`.
Component whole_component(const ModelView& view, const Parameters& parameters, Names roots = trunk_roots());

}  // namespace lorabake::families
