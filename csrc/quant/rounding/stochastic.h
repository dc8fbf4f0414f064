// Rounding whose mean is exactly weight + change, for every weight.
//
// A block keeps its grid, and each code moves to the level above or below its target, with the chances that make the
// mean right. A target beyond an end level would be clamped, so the grid is first stretched just far enough to hold it.
#pragma once

#include "quant/rounding/scales.h"

namespace lorabake::LORABAKE_ISA {

// Stretches the grid over `targets`, and returns the lanes where that would take too much, or cannot be done because
// a scale is zero.
template <class Grid>
LORABAKE_INLINE I stretch(Block<Grid>& block, const F (&targets)[Grid::kWeights]) {
  using Levels = typename Grid::Levels;
  // Rounding a coarse scale is itself noisy, so those are stretched less.
  constexpr float kMostStretch = Grid::kScaleFormat == ScaleFormat::kHalf ? 1.25F : 1.02F;
  const Extremes<Grid> extremes(targets);
  I is_hopeless = {};

  if constexpr (Block<Grid>::kHasMinimum) {
    F lowering = {};
    for (int group = 0; group < Grid::kGroups; ++group) {
      const F excess = max(-block.offset(group) - extremes.least[group], F{});
      lowering = max(lowering, divide_or_zero(excess, abs(block.sub_minimum[group])));
      is_hopeless |= ((excess > 0.0F) & (block.sub_minimum[group] == 0.0F)) | (block.step(group) < 0.0F);
    }
    block.minimum += Block<Grid>::kHasSubScales ? lowering : -lowering;
  }

  F factor = splat(1);
  for (int group = 0; group < Grid::kGroups; ++group) {
    const F step = block.step(group);
    const F least = extremes.least[group] + block.offset(group);
    const F greatest = extremes.greatest[group] + block.offset(group);
    factor = max(factor, divide_or_zero(step < 0.0F ? least : greatest, step * Levels::kHighest));
    if constexpr (Levels::kLowest < 0)
      factor = max(factor, divide_or_zero(step < 0.0F ? greatest : least, step * Levels::kLowest));
    is_hopeless |= (step == 0.0F) & ((least != 0.0F) | (greatest != 0.0F));
  }
  block.scale *= factor;
  return is_hopeless | ~(factor <= kMostStretch);
}

template <class Grid>
LORABAKE_RULE void round_stochastically(Block<Grid>& block, const F (&delta)[Grid::kWeights], const Draws& draws) {
  F targets[Grid::kWeights];
  block.values(targets);
  for (int i = 0; i < Grid::kWeights; ++i) targets[i] += delta[i];

  if (const I needs_new_grid = stretch(block, targets); any(needs_new_grid)) {
    Block<Grid> covering = block;
    cover(covering, targets);
    block.take(needs_new_grid, covering);
  }
  for (int group = 0, i = 0; group < Grid::kGroups; ++group) {
    const F inverse_step = divide_or_zero(splat(1), block.step(group));
    const F offset = block.offset(group);
    for (int n = 0; n < Grid::kGroupWeights; ++n, ++i) {
      block.level[i] = round_to_level<typename Grid::Levels>((targets[i] + offset) * inverse_step, draws[i]);
    }
  }
  round_scales_stochastically(block, draws);
}

}  // namespace lorabake::LORABAKE_ISA
