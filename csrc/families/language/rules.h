// Reads a table of what llama.cpp's converter makes of each parameter, in both directions.
#pragma once

#include "families/language/sizes.h"
#include "families/targets.h"
#include "tables/row.h"

namespace lorabake::families {

// An entry of a table: see lorabake_tables/language/schema.py.
struct Rule {
  Names tensors;
  Names names;
  std::string rows = {};
  std::string columns = {};
  double added = 0;
  std::string sizes = {};
  std::string build = {};
  std::string refusal = {};
};
using Table = std::vector<Rule>;

Table table_in(const Row& entries);
// An architecture's own, and that of its other names.
std::vector<Table> tables_of(const Row& architecture);

// The parameters as they were before conversion, placed in a GGUF's tensors. An earlier table wins.
Parameters trained_parameters(const Parameters& gguf, const std::vector<Table>& tables, const Sizes& sizes);
// The GGUF tensors that conversion would give, placed in a checkpoint's tensors, whose names have no root.
Parameters converted_parameters(const Parameters& trained, const std::vector<Table>& tables, const Sizes& sizes);

}  // namespace lorabake::families
