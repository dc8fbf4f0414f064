// Letting a group's step carry part of a small change.
//
// Moving a code costs a whole gap of noise, however small the change. The step can grow by far less, but that moves
// the whole group, along v = level − pivot. With x the change and w the columns' weights, a relative growth g carries
// the share g·<v, wx> / <x, wx> of the change, and adds the noise g²·<v, wv>. The rest is left to the codes, whose
// noise is proportional to their share. Everything here is in units of the group's step.
#pragma once

#include "quant/rounding/importance.h"
#include "quant/rounding/scales.h"

namespace lorabake::LORABAKE_ISA {

// The usual distance between neighbouring levels. The uneven grids have four bits.
template <class Levels>
inline constexpr float kGap = Levels::kIsEven ? 1 : (Levels::kHighest - Levels::kLowest) / 15;

struct GroupSums {
  F squares = {};           // <x, x>
  F weighted_squares = {};  // <x, wx>
  F size = {};              // Σ |x|
  F weighted_size = {};     // Σ w·|x|
  F reachable = {};         // <x, x>, with one x cut off at the end levels
  F accepted = {};          // the same, times the weights' willingness
  F accepted_heavy = {};    // the same, times the columns' heaviness
  F along = {};             // <v, x>
  F weighted_along = {};    // <v, wx>
  F weighted_norm = {};     // <v, wv>
};

// The relative growth of the step that gives the least noise in all.
template <class Levels>
LORABAKE_INLINE F best_growth(const GroupSums& sums) {
  const F code_noise = kGap<Levels> * sums.weighted_size * sums.squares / max(sums.reachable, 1e-3F * sums.squares);
  const F best = 0.5F * code_noise * sums.weighted_along / (sums.weighted_norm * sums.weighted_squares);
  return abs(best) > 0.0F ? best : F{};  // NaN where nothing changes
}

// No growth carries more than the whole change. So a change that is parallel to the weights, as DoRA's is, comes out
// exactly instead of amplified.
LORABAKE_INLINE F limited(F growth, const GroupSums& sums) {
  const F share = max(growth * sums.along / sums.squares, growth * sums.weighted_along / sums.weighted_squares);
  return clamp(growth / max(share, splat(1)), -0.25F, 0.25F);
}

// The level that stays put when the step grows. Moving a group's mean instead would be cheap in weight space, but
// a layer's inputs have a mean too, and the model suffers.
template <class Grid>
LORABAKE_INLINE F pivot_of(const Block<Grid>& block) {
  if constexpr (!Block<Grid>::kHasMinimum) return F{};
  return divide_or_zero(Block<Grid>::kHasSubScales ? block.minimum : -block.minimum, block.scale);
}

// An f16 scale is as good as continuous.
template <class Grid>
LORABAKE_INLINE F grow_scale(Block<Grid>& block, const GroupSums& sums, const Draws& draws) {
  const F growth = limited(best_growth<typename Grid::Levels>(sums), sums);
  block.minimum += block.minimum * growth;
  block.scale += block.scale * growth;
  round_scales_stochastically(block, draws);
  return growth;
}

// A sub-scale moves by one now and then, and its sub-minimum with it. Like a code's, its noise is then proportional to
// its share; it is the cheaper of the two if the best growth is over half a unit.
template <class Grid>
LORABAKE_INLINE F grow_sub_scale(Block<Grid>& block, int group, const GroupSums& sums, F draw) {
  using SubLevels = typename Grid::SubLevels;
  F& sub_scale = block.sub_scale[group];
  F& sub_minimum = block.sub_minimum[group];
  const F best = best_growth<typename Grid::Levels>(sums);
  const F move = with_sign_of(best * sub_scale, splat(1));
  const auto has_room = [move](F level) {
    return move > 0.0F ? level < SubLevels::kHighest : level > SubLevels::kLowest;
  };

  I is_worthwhile = (abs(best * sub_scale) > 0.5F) & (abs(sub_scale) >= 4.0F) & has_room(sub_scale);
  if constexpr (Block<Grid>::kHasMinimum) is_worthwhile &= has_room(sub_minimum);
  const F growth = is_worthwhile ? limited(move / sub_scale, sums) : F{};
  const F made = abs(growth * sub_scale) > draw ? move : F{};
  sub_scale += made;
  if constexpr (Block<Grid>::kHasMinimum) sub_minimum += made;
  return growth;
}

// Returns how much the group's step grew on average. MXFP4's and NVFP4's scales are too coarse to be of use.
template <class Grid>
LORABAKE_INLINE F grow_step(Block<Grid>& block, int group, const GroupSums& sums, const Draws& draws) {
  if constexpr (Block<Grid>::kHasSubScales) return grow_sub_scale(block, group, sums, draws[kScaleDraws + group]);
  if constexpr (!Block<Grid>::kHasSubScales && Grid::kScaleFormat == ScaleFormat::kHalf)
    return grow_scale(block, sums, draws);
  return F{};
}

}  // namespace lorabake::LORABAKE_ISA
