// Choosing a block's scales, and making them numbers that its type can store.
#pragma once

#include "quant/rounding/block.h"
#include "quant/rounding/draws.h"

namespace lorabake::LORABAKE_ISA {

// The distance between the storable scales around `scale`.
template <class Grid>
LORABAKE_INLINE F scale_step_at(F scale) {
  if constexpr (Grid::kScaleFormat == ScaleFormat::kHalf) return Half::step_at(scale);
  if constexpr (Grid::kScaleFormat == ScaleFormat::kE4M3PerGroup) return 0.5F * E4M3::step_at(2.0F * scale);
  return max(from_bits(bits_of(scale) & 0x7F800000U), splat(0x1p-126F));
}

template <class Grid>
LORABAKE_INLINE F round_scale_up(F scale) {
  const F step = scale_step_at<Grid>(scale);
  return ceil(scale / step) * step;
}

template <class Grid>
LORABAKE_INLINE F round_scale(F scale, F draw) {
  const F step = scale_step_at<Grid>(scale);
  const F below = floor(scale / step);
  return (scale / step - below > draw ? below + 1.0F : below) * step;
}

// A value is a product of scale and level, so rounding each without bias, and independently, leaves it without bias.
template <class Grid>
LORABAKE_INLINE void round_scales_stochastically(Block<Grid>& block, const Draws& draws) {
  if constexpr (Grid::kScaleFormat == ScaleFormat::kE4M3PerGroup) {
    for (int group = 0; group < Grid::kGroups; ++group) {
      block.sub_scale[group] = round_scale<Grid>(block.step(group), draws[kScaleDraws + group]);
    }
    block.scale = splat(1);
  } else {
    block.scale = round_scale<Grid>(block.scale, draws[kScaleDraws]);
    if constexpr (Block<Grid>::kHasMinimum) block.minimum = round_scale<Grid>(block.minimum, draws[kScaleDraws + 1]);
  }
}

// The least and the greatest value in each group.
template <class Grid>
struct Extremes {
  F least[Grid::kGroups];
  F greatest[Grid::kGroups];

  LORABAKE_INLINE explicit Extremes(const F (&values)[Grid::kWeights]) {
    for (int group = 0, i = 0; group < Grid::kGroups; ++group) {
      F low = values[i];
      F high = values[i];
      for (int n = 0; n < Grid::kGroupWeights; ++n, ++i) {
        low = min(low, values[i]);
        high = max(high, values[i]);
      }
      least[group] = low;
      greatest[group] = high;
    }
  }
};

// Sets `factor` and `multiples` so that each product is at least as large as `needed`, with its sign.
template <class Grid>
LORABAKE_INLINE void factor_upwards(const F (&needed)[Grid::kGroups], F& factor, F (&multiples)[Grid::kGroups]) {
  constexpr float kHighest = Grid::SubLevels::kHighest;
  F largest = {};
  for (const F value : needed) largest = max(largest, abs(value));
  factor = round_scale_up<Grid>(largest / kHighest);
  for (int group = 0; group < Grid::kGroups; ++group) {
    multiples[group] =
        with_sign_of(needed[group], min(ceil(divide_or_zero(abs(needed[group]), factor)), splat(kHighest)));
  }
}

template <class Grid>
LORABAKE_INLINE void cover_from_below(Block<Grid>& block, const Extremes<Grid>& extremes) {
  if constexpr (Block<Grid>::kHasSubScales) {
    F offsets[Grid::kGroups];
    for (int group = 0; group < Grid::kGroups; ++group) offsets[group] = max(-extremes.least[group], F{});
    factor_upwards<Grid>(offsets, block.minimum, block.sub_minimum);
  } else {
    block.minimum = -round_scale_up<Grid>(-extremes.least[0]);
  }
}

// The smallest step whose levels reach from `least` to `greatest`. Where the levels reach further below zero than
// above it, a negative step may be the smaller one.
template <class Levels>
LORABAKE_INLINE F covering_step(F least, F greatest) {
  if constexpr (Levels::kLowest == 0) return max(greatest / Levels::kHighest, F{});
  const F upright = max(least / Levels::kLowest, greatest / Levels::kHighest);
  if constexpr (Levels::kLowest == -Levels::kHighest) return upright;
  const F mirrored = max(-greatest / Levels::kLowest, -least / Levels::kHighest);
  return upright <= mirrored ? upright : -mirrored;
}

// Gives the block the tightest storable scales under which none of `targets` lies beyond the end levels.
template <class Grid>
LORABAKE_RULE void cover(Block<Grid>& block, const F (&targets)[Grid::kWeights]) {
  const Extremes<Grid> extremes(targets);
  if constexpr (Block<Grid>::kHasMinimum) cover_from_below(block, extremes);
  F steps[Grid::kGroups];
  for (int group = 0; group < Grid::kGroups; ++group) {
    steps[group] =
        covering_step<typename Grid::Levels>(extremes.least[group], extremes.greatest[group] + block.offset(group));
  }
  if constexpr (Block<Grid>::kHasSubScales) {
    factor_upwards<Grid>(steps, block.scale, block.sub_scale);
  } else if constexpr (Grid::kScaleFormat == ScaleFormat::kE4M3PerGroup) {
    block.scale = splat(1);
    for (int group = 0; group < Grid::kGroups; ++group) block.sub_scale[group] = round_scale_up<Grid>(steps[group]);
  } else {
    block.scale = with_sign_of(steps[0], round_scale_up<Grid>(abs(steps[0])));
  }
}

}  // namespace lorabake::LORABAKE_ISA
