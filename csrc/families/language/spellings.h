// The other names of a checkpoint's parameters: those of transformers in memory, of MLX and of vLLM.
#pragma once

#include "families/hints.h"
#include "families/targets.h"

namespace lorabake::families {

// Adds every other name that an adapter may have for these parameters, for their parts and for their stacks.
// `interleaved` are the packed modules whose parts alternate head by head.
void add_spellings(Parameters& parameters, const Value& config, const Hints& hints, Names interleaved,
                   bool has_alternating_experts);

}  // namespace lorabake::families
