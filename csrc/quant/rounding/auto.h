// The best rounding that we know, chosen block by block. docs/rounding.md has the reasons and the measurements.
#pragma once

#include "quant/rounding/nudge.h"
#include "quant/rounding/refit.h"
#include "quant/rounding/stochastic.h"

namespace lorabake::LORABAKE_ISA {

// From this mean change on, in gaps between levels, rounding to nearest loses none of it.
inline constexpr float kLargeGaps = 0.5F;
// A greater change is refused. No f16 scale reaches so far, and far beyond it the squares in the search for a grid
// overflow, so that it would choose zeros.
inline constexpr float kLargestBlockChange = 1e9F;

// `words` are the block as it was stored. The rare paths unpack them again, which spares the usual one a copy.
template <class Grid, class Columns>
LORABAKE_RULE void round_by_size(Block<Grid>& block, const U* words, const F (&delta)[Grid::kWeights],
                                 const Draws& draws, const Columns& columns) {
  revive_groups(block);
  Nudge<Grid, Columns> nudge(block, delta, columns);
  const I is_large = ~(nudge.gaps() < kLargeGaps);
  const I is_stuck = any(~is_large) ? nudge.apply(block, draws) & ~is_large : I{};
  if (any(is_stuck)) {
    Block<Grid> stretched;
    stretched.unpack(words);
    round_stochastically(stretched, delta, draws);
    block.take(is_stuck, stretched);
  }
  if (any(is_large)) {
    Block<Grid> fresh;
    fresh.unpack(words);
    refit(fresh, delta, columns);
    block.take(is_large, fresh);
  }
}

template <class Grid>
LORABAKE_RULE void round_automatically(Block<Grid>& block, const U* words, const F (&delta)[Grid::kWeights],
                                       const Draws& draws, const float* importance) {
  if (importance == nullptr) {
    round_by_size(block, words, delta, draws, EqualColumns{});
  } else {
    round_by_size(block, words, delta, draws, WeightedColumns<Grid::kWeights>(importance));
  }
}

}  // namespace lorabake::LORABAKE_ISA
