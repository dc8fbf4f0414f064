// A model's parameters as transformers holds them in memory, by lorabake_tables/language/renamings.py.
#pragma once

#include "families/targets.h"
#include "formats/value.h"

namespace lorabake::families {

// Adds the parameters that transformers makes of these, for the model with this config and for its parts.
void add_loaded_names(Parameters& parameters, const Value& config);
// The same for models of which only the `model_type` is known.
void add_loaded_names_of_types(Parameters& parameters, const Names& model_types);

}  // namespace lorabake::families
