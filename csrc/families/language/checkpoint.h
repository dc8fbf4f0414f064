// A model in its trainer's own names: a safetensors file or folder, or arrays in memory.
#pragma once

#include "families/hints.h"
#include "families/model_layout.h"

namespace lorabake::families {

// Its config tells its quirks; without one, names and shapes tell what they can.
ModelLayout checkpoint_layout(const ModelView& view, const Hints& hints);

}  // namespace lorabake::families
