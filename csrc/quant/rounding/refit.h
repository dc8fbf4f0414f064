// A fresh quantization: try a few grids for each group, keep the one that fits best, and round to nearest.
#pragma once

#include "quant/rounding/importance.h"
#include "quant/rounding/scales.h"

namespace lorabake::LORABAKE_ISA {

// value = step · level − offset
struct Fit {
  F step = {};
  F offset = {};
  F error = splat(kLargestFloat);
};

// One group's targets, and the search for their grid.
template <class Grid, class Columns>
class GroupFitter {
 public:
  LORABAKE_INLINE GroupFitter(const F* targets, const Columns& columns, int group)
      : targets_(targets), columns_(columns), first_(group * Grid::kGroupWeights) {}

  // The trials put the outermost target at a range of places around the end level.
  LORABAKE_INLINE Fit search(F least, F greatest) const {
    if constexpr (kHasMinimum && Block<Grid>::kHasSubScales) least = min(least, F{});
    const F outermost = greatest > -least ? greatest : least;
    Fit best;
    for (int trial = 0; trial < kTrials; ++trial) {
      const float beyond = (trial - 0.5F * (kTrials - 1)) * kSpacing;
      if constexpr (kHasMinimum) {
        const F step = (greatest - least) / (Levels::kHighest + beyond);
        keep_better(best, fit(step, -least - 0.5F * beyond * step));
      } else if constexpr (Levels::kIsEven) {
        keep_better(best, fit(outermost / (Levels::kLowest - beyond), F{}));
      } else {
        keep_better(best, fit(outermost / (Levels::kLowest * (1 + beyond / 8)), F{}));
        if constexpr (Levels::kLowest != -Levels::kHighest) {
          keep_better(best, fit(outermost / (Levels::kHighest * (1 + beyond / 8)), F{}));
        }
      }
    }
    return best;
  }

  // The error of rounding to nearest on this grid.
  LORABAKE_INLINE Fit score(F step, F offset) const {
    const F inverse_step = divide_or_zero(splat(1), step);
    F error = {};
    for (int i = first_; i < first_ + Grid::kGroupWeights; ++i) {
      const F target = targets_[i] + offset;
      const F miss = target - step * nearest_level<Levels>(target * inverse_step);
      error += columns_.weight(i) * miss * miss;
    }
    return {step, offset, error};
  }

  LORABAKE_INLINE static I keep_better(Fit& best, const Fit& other) {
    const I is_better = other.error < best.error;
    best = {is_better ? other.step : best.step, is_better ? other.offset : best.offset,
            is_better ? other.error : best.error};
    return is_better;
  }

 private:
  using Levels = typename Grid::Levels;
  static constexpr bool kHasMinimum = Block<Grid>::kHasMinimum;
  static constexpr int kTrials = 9;
  // Not a quarter, which would put the outermost target midway between two levels and let its last bit decide.
  static constexpr float kSpacing = 0.24F;

  // Rounds on this grid, then corrects step and offset by least squares. Working on the misses, which are small,
  // keeps the error accurate in f32.
  LORABAKE_INLINE Fit fit(F step, F offset) const {
    const F inverse_step = divide_or_zero(splat(1), step);
    float total = 0;
    F levels = {};
    F misses = {};
    F level_squares = {};
    F products = {};
    F error = {};
    for (int i = first_; i < first_ + Grid::kGroupWeights; ++i) {
      const F target = kHasMinimum ? targets_[i] + offset : targets_[i];
      const F level = nearest_level<Levels>(target * inverse_step);
      const F miss = target - step * level;
      const float w = columns_.weight(i);
      total += w;
      levels += w * level;
      misses += w * miss;
      level_squares += w * level * level;
      products += w * level * miss;
      error += w * miss * miss;
    }
    const F stretch = divide_or_zero(products, level_squares);
    const Fit stretched = {step + stretch, offset, error - stretch * products};
    if constexpr (!kHasMinimum) return stretched;

    const F spread = level_squares - levels * levels / total;
    const F slope = spread > 1e-4F * level_squares ? (products - levels * misses / total) / spread : F{};
    const F rise = (misses - slope * levels) / total;
    Fit both = {step + slope, offset - rise, error - slope * products - rise * misses};
    // Sub-minimums have no sign.
    if constexpr (Block<Grid>::kHasSubScales) both.error = both.offset < 0.0F ? splat(kLargestFloat) : both.error;
    keep_better(both, stretched);
    return both;
  }

  const F* targets_;
  const Columns& columns_;
  int first_;
};

// The f16 factor that puts the largest of `fits`' members on the furthest sub-level.
template <class Grid>
LORABAKE_INLINE F common_factor(const Fit (&fits)[Grid::kGroups], F Fit::* member) {
  using SubLevels = typename Grid::SubLevels;
  F largest = {};
  for (const Fit& fit : fits) largest = abs(fit.*member) > abs(largest) ? fit.*member : largest;
  const F factor = largest / (SubLevels::kLowest < 0 ? SubLevels::kLowest : SubLevels::kHighest);
  return with_sign_of(factor, round_scale_up<Grid>(abs(factor)));
}

// Of the sub-scales and sub-minimums on either side of a group's fit, takes the pair with the least error.
template <class Grid, class Fitter>
LORABAKE_INLINE void choose_sub_scales(Block<Grid>& block, int group, const Fit& fit, const Fitter& fitter) {
  const Bracket scales = Grid::SubLevels::around(divide_or_zero(fit.step, block.scale));
  const Bracket minimums = Grid::SubLevels::around(divide_or_zero(fit.offset, block.minimum));
  Fit best;
  for (int trial = 0; trial < (Block<Grid>::kHasMinimum ? 4 : 2); ++trial) {
    const F sub_scale = trial % 2 == 0 ? scales.below : scales.above;
    const F sub_minimum = trial < 2 ? minimums.below : minimums.above;
    const I is_better = Fitter::keep_better(best, fitter.score(block.scale * sub_scale, block.minimum * sub_minimum));
    block.sub_scale[group] = is_better ? sub_scale : block.sub_scale[group];
    block.sub_minimum[group] = is_better ? sub_minimum : block.sub_minimum[group];
  }
}

// MXFP4 and NVFP4 have few scales: the smallest that covers the group, and those around it, are all tried.
template <class Grid, class Fitter>
LORABAKE_INLINE F choose_coarse_step(F outermost, const Fitter& fitter) {
  constexpr bool kIsPowerOfTwo = Grid::kScaleFormat == ScaleFormat::kPowerOfTwo;
  F step = round_scale_up<Grid>(outermost / (kIsPowerOfTwo ? 24.0F : 14.0F));
  Fit best = {step};
  for (int trial = 0; trial < (kIsPowerOfTwo ? 2 : 8); ++trial, step += scale_step_at<Grid>(step)) {
    Fit fit = fitter.score(step, F{});
    if (!kIsPowerOfTwo) fit.error = step > E4M3::kLargest / 2 ? splat(kLargestFloat) : fit.error;
    Fitter::keep_better(best, fit);
  }
  return best.step;
}

template <class Grid, class Columns>
LORABAKE_RULE void choose_scales(Block<Grid>& block, const F (&targets)[Grid::kWeights], const Columns& columns) {
  const Extremes<Grid> extremes(targets);
  const auto fitter = [&](int group) { return GroupFitter<Grid, Columns>(targets, columns, group); };
  if constexpr (Grid::kScaleFormat != ScaleFormat::kHalf) {
    for (int group = 0; group < Grid::kGroups; ++group) {
      F& step = Grid::kGroups == 1 ? block.scale : block.sub_scale[group];
      step = choose_coarse_step<Grid>(max(extremes.greatest[group], -extremes.least[group]), fitter(group));
    }
  } else {
    Fit fits[Grid::kGroups];
    for (int group = 0; group < Grid::kGroups; ++group)
      fits[group] = fitter(group).search(extremes.least[group], extremes.greatest[group]);
    if constexpr (Block<Grid>::kHasSubScales) {
      block.scale = common_factor<Grid>(fits, &Fit::step);
      block.minimum = common_factor<Grid>(fits, &Fit::offset);
      for (int group = 0; group < Grid::kGroups; ++group) choose_sub_scales(block, group, fits[group], fitter(group));
    } else {
      block.scale = round_scale<Grid>(fits[0].step, splat(0.5F));
      block.minimum = round_scale<Grid>(-fits[0].offset, splat(0.5F));
    }
  }
}

template <class Grid, class Columns>
LORABAKE_RULE void refit(Block<Grid>& block, const F (&delta)[Grid::kWeights], const Columns& columns) {
  F targets[Grid::kWeights];
  block.values(targets);
  for (int i = 0; i < Grid::kWeights; ++i) targets[i] += delta[i];
  choose_scales(block, targets, columns);
  for (int group = 0, i = 0; group < Grid::kGroups; ++group) {
    const F inverse_step = divide_or_zero(splat(1), block.step(group));
    const F offset = block.offset(group);
    for (int n = 0; n < Grid::kGroupWeights; ++n, ++i) {
      block.level[i] = nearest_level<typename Grid::Levels>((targets[i] + offset) * inverse_step);
    }
  }
}

}  // namespace lorabake::LORABAKE_ISA
