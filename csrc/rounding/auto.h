// The best rounding that we know for a block.
#pragma once

#include "rounding/stochastic.h"

namespace lorabake::LORABAKE_ISA {

template <class Grid>
void round_automatically(Block<Grid>& block, const F (&delta)[Grid::kWeights], const Draws& draws,
                         const float* /*importance*/) {
  round_stochastically(block, delta, draws);
}

}  // namespace lorabake::LORABAKE_ISA
