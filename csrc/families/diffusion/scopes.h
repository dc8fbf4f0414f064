// A family's table of layers, in the terms of lorabake_tables/diffusion/schema.py.
#pragma once

#include "models/view.h"
#include "tables/row.h"

namespace lorabake::families {

struct Form {
  Names names;
  std::vector<int64_t> pieces = {0};

  bool operator==(const Form&) const = default;
};

struct Layer {
  std::vector<Form> forms;
  std::vector<int64_t> square_pieces = {};
  std::optional<Row> only_for = {};
  bool grows = false;
  int64_t axes = 0;
  bool is_tied = false;
  bool transposed_if_bare = false;
};

struct Scope {
  Names names;
  std::vector<Layer> layers = {};
};

// For a model with these parameters, on which the numbering of a UNet's blocks depends.
std::vector<Scope> scopes_of(const Row& family, const Shapes& shapes);

}  // namespace lorabake::families
