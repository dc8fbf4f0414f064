// Finds a model's row in lorabake_tables/language/architectures.py.
#pragma once

#include "families/language/rules.h"
#include "models/view.h"

namespace lorabake::families {

struct Architecture {
  std::string name;  // in llama.cpp's words; empty if its conversion to GGUF is not known
  Row row;
};

// One without quirks stands for a type that is not listed.
Architecture architecture_of_type(const std::string& model_type);
// The row for a GGUF of the architecture `name`, which may be from Ollama's converter.
std::optional<Row> architecture_of_gguf(const ModelView& view, const std::string& name);
// Whether it is from Ollama's converter, which keeps a vision tower in the model's own file.
bool has_inner_tower(const ModelView& view);
// Of the row and all its variants.
Names all_model_types(const Row& architecture);

// For tensors that a caller gives with a config: as much of what llama.cpp's converter writes as decides names and row
// orders, and the view's metadata lacks. Throws if a head count that row orders depend on is missing.
Value::Object implied_metadata(const ModelView& view);

}  // namespace lorabake::families
