// Packed modules: several layers stacked by rows in one tensor, where the model and the adapter disagree on which.
// lorabake_tables/packings.py lists them.
#pragma once

#include "families/hints.h"
#include "families/targets.h"
#include "tables/row.h"

namespace lorabake::families {

inline constexpr const char* kQkvSizes = "qkv";
inline constexpr const char* kAnySizes = "any";

struct Packing {
  std::string packed;
  Names parts;
  Indices proportions = {};
  std::string sizes = {};  // what is known without those
  Names consumers = {};
  int64_t consumed_part = 0;
  int64_t rows_per_input = 1;  // 2 where the query carries a gate for each of its rows
  std::string refusal = {};    // why this model's packed tensor cannot be cut into the parts
};
using Packings = std::vector<Packing>;

// Those of checkpoints, and those of llama.cpp's converter, whose first is attention's.
Packings usual_packings();
Packings gguf_fusions();

// The parts of each packed module, by name. Those whose rows are not known carry a refusal.
Named split_modules(const Parameters& parameters, const Packings& packings, const Value& config, const Hints& hints);
// The packed form of each full set of parts, by name.
Named joined_modules(const Parameters& parameters, const Packings& packings);
// Both, as far as their names are free. Neither is expanded again.
Named packed_targets(const Parameters& parameters, const Packings& packings, const Value& config, const Hints& hints);

}  // namespace lorabake::families
