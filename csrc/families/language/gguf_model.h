// A model in llama.cpp's names: its own tensors, and the checkpoint's parameters that they were converted from.
#pragma once

#include "families/hints.h"
#include "families/model_layout.h"

namespace lorabake::families {

// Of the architecture `name`. An unknown one answers only to its own tensors' names.
ModelLayout gguf_layout(const ModelView& view, const std::string& name, const Hints& hints);

}  // namespace lorabake::families
