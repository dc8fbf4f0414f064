// Quantizes a block anew: tries a few scales for each sub-block, keeps the best, and rounds to nearest. It is the
// counterpart of make_qx_quants and make_qkx2_quants in ggml-quants.c.
#pragma once

#include "quant/rounding/importance.h"
#include "quant/rounding/scales.h"

namespace lorabake::LORABAKE_ISA {

// value = step · quant − offset
struct Fit {
  F step = {};
  F offset = {};
  F error = splat(kMaxFloat);
};

// Searches for the step and offset that fit one sub-block's targets.
template <class QuantFormat, class Importance>
class SubBlockFitter {
 public:
  LORABAKE_INLINE SubBlockFitter(const F* targets, const Importance& importance, int sub_block)
      : targets_(targets), importance_(importance), first_(sub_block * QuantFormat::kSubBlockWeights) {}

  // The best fit, for targets from `least` to `greatest`. The trials put the extreme target at a range of places around
  // the end quant; with a minimum, each of the two extremes at three.
  LORABAKE_INLINE Fit search(F least, F greatest) const {
    if constexpr (kHasMinimum && Block<QuantFormat>::kHasSubScales) least = min(least, F{});
    const F extreme = greatest > -least ? greatest : least;
    Fit best;
    for (int trial = 0; trial < kTrials; ++trial) {
      const float overshoot = (trial - 0.5F * (kTrials - 1)) * kSpacing;
      if constexpr (kHasMinimum) {
        const int lower_place = trial / 3 - 1;
        const int upper_place = trial % 3 - 1;
        const F step = (greatest - least) / (Quants::kMax + (lower_place + upper_place) * kSpacing);
        keep_better(best, fit(step, -least - lower_place * kSpacing * step));
      } else if constexpr (Quants::kIsUniform) {
        keep_better(best, fit(extreme / (Quants::kMin - overshoot), F{}));
      } else {
        keep_better(best, fit(extreme / (Quants::kMin * (1 + overshoot / 8)), F{}));
        if constexpr (Quants::kMin != -Quants::kMax) {
          keep_better(best, fit(extreme / (Quants::kMax * (1 + overshoot / 8)), F{}));
        }
      }
    }
    return best;
  }

  // The error of rounding to nearest with this step and offset.
  LORABAKE_INLINE Fit score(F step, F offset) const {
    const F inverse_step = divide_or_zero(splat(1), step);
    F error = {};
    for (int i = first_; i < first_ + QuantFormat::kSubBlockWeights; ++i) {
      const F target = targets_[i] + offset;
      const F residual = target - step * nearest_quant<Quants>(target * inverse_step);
      error += importance_.weight(i) * residual * residual;
    }
    return {step, offset, error};
  }

  // Replaces `best` where `other` has the smaller error, and returns those lanes.
  LORABAKE_INLINE static I keep_better(Fit& best, const Fit& other) {
    const I is_better = other.error < best.error;
    best = {is_better ? other.step : best.step, is_better ? other.offset : best.offset,
            is_better ? other.error : best.error};
    return is_better;
  }

 private:
  using Quants = typename QuantFormat::Quants;
  static constexpr bool kHasMinimum = Block<QuantFormat>::kHasMinimum;
  static constexpr int kTrials = 9;
  // Not a quarter, which would put the extreme target midway between two quants and let its last bit decide.
  static constexpr float kSpacing = 0.24F;

  // Rounds with this step and offset, then corrects both by least squares. Working on the residuals, which are small,
  // keeps the error accurate in f32.
  LORABAKE_INLINE Fit fit(F step, F offset) const {
    const F inverse_step = divide_or_zero(splat(1), step);
    F total = {};
    F quants = {};
    F residuals = {};
    F quant_squares = {};
    F products = {};
    F error = {};
    for (int i = first_; i < first_ + QuantFormat::kSubBlockWeights; ++i) {
      const F target = kHasMinimum ? targets_[i] + offset : targets_[i];
      const F quant = nearest_quant<Quants>(target * inverse_step);
      const F residual = target - step * quant;
      const auto w = importance_.weight(i);
      total += w;
      quants += w * quant;
      residuals += w * residual;
      quant_squares += w * quant * quant;
      products += w * quant * residual;
      error += w * residual * residual;
    }
    const F step_change = divide_or_zero(products, quant_squares);
    const Fit step_only = {step + step_change, offset, error - step_change * products};
    if constexpr (!kHasMinimum) return step_only;

    const F variance = quant_squares - quants * quants / total;
    const F slope = variance > 1e-4F * quant_squares ? (products - quants * residuals / total) / variance : F{};
    const F intercept = (residuals - slope * quants) / total;
    Fit both = {step + slope, offset - intercept, error - slope * products - intercept * residuals};
    // Sub-minimums have no sign.
    if constexpr (Block<QuantFormat>::kHasSubScales) both.error = both.offset < 0.0F ? splat(kMaxFloat) : both.error;
    keep_better(both, step_only);
    return both;
  }

  const F* targets_;
  const Importance& importance_;
  int first_;
};

// The f16 factor that puts the largest of `fits`' members on the furthest sub-quant.
template <class QuantFormat>
LORABAKE_INLINE F super_block_scale(const Fit (&fits)[QuantFormat::kSubBlocks], F Fit::* member) {
  using ScaleQuants = typename QuantFormat::ScaleQuants;
  F largest = {};
  for (const Fit& fit : fits) largest = abs(fit.*member) > abs(largest) ? fit.*member : largest;
  const F factor = largest / (ScaleQuants::kMin < 0 ? ScaleQuants::kMin : ScaleQuants::kMax);
  return with_sign_of(factor, round_scale_up<QuantFormat>(abs(factor)));
}

// Of the sub-scales and sub-minimums on either side of a sub-block's fit, takes the pair with the least error.
template <class QuantFormat, class Fitter>
LORABAKE_INLINE void choose_sub_scales(Block<QuantFormat>& block, int sub_block, const Fit& fit, const Fitter& fitter) {
  const Neighbours scales = QuantFormat::ScaleQuants::neighbours(divide_or_zero(fit.step, block.scale));
  const Neighbours minimums = QuantFormat::ScaleQuants::neighbours(divide_or_zero(fit.offset, block.minimum));
  Fit best;
  for (int trial = 0; trial < (Block<QuantFormat>::kHasMinimum ? 4 : 2); ++trial) {
    const F sub_scale = trial % 2 == 0 ? scales.below : scales.above;
    const F sub_minimum = trial < 2 ? minimums.below : minimums.above;
    const I is_better = Fitter::keep_better(best, fitter.score(block.scale * sub_scale, block.minimum * sub_minimum));
    block.sub_scale[sub_block] = is_better ? sub_scale : block.sub_scale[sub_block];
    block.sub_minimum[sub_block] = is_better ? sub_minimum : block.sub_minimum[sub_block];
  }
}

// The best step for MXFP4 or NVFP4. They have few scales, so all those near the smallest that holds `extreme` are
// tried.
template <class QuantFormat, class Fitter>
LORABAKE_INLINE F choose_coarse_step(F extreme, const Fitter& fitter) {
  constexpr bool kIsE8M0 = QuantFormat::kScaleFormat == ScaleFormat::kE8M0;
  F step = round_scale_up<QuantFormat>(extreme / (kIsE8M0 ? 24.0F : 14.0F));
  Fit best = {step};
  for (int trial = 0; trial < (kIsE8M0 ? 2 : 8); ++trial, step += scale_step_at<QuantFormat>(step)) {
    Fit fit = fitter.score(step, F{});
    if (!kIsE8M0) fit.error = step > E4M3::kMax / 2 ? splat(kMaxFloat) : fit.error;
    Fitter::keep_better(best, fit);
  }
  return best.step;
}

// Sets all the block's scales and minimums, to storable values that fit `targets`.
template <class QuantFormat, class Importance>
LORABAKE_RULE void choose_scales(Block<QuantFormat>& block, const F (&targets)[QuantFormat::kWeights],
                                 const Importance& importance) {
  const MinMax<QuantFormat> range(targets);
  const auto fitter = [&](int sub_block) {
    return SubBlockFitter<QuantFormat, Importance>(targets, importance, sub_block);
  };
  if constexpr (QuantFormat::kScaleFormat != ScaleFormat::kF16) {
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      F& step = QuantFormat::kSubBlocks == 1 ? block.scale : block.sub_scale[sub_block];
      step =
          choose_coarse_step<QuantFormat>(max(range.greatest[sub_block], -range.least[sub_block]), fitter(sub_block));
    }
  } else {
    Fit fits[QuantFormat::kSubBlocks];
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
      fits[sub_block] = fitter(sub_block).search(range.least[sub_block], range.greatest[sub_block]);
    if constexpr (Block<QuantFormat>::kHasSubScales) {
      block.scale = super_block_scale<QuantFormat>(fits, &Fit::step);
      block.minimum = super_block_scale<QuantFormat>(fits, &Fit::offset);
      for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
        choose_sub_scales(block, sub_block, fits[sub_block], fitter(sub_block));
    } else {
      block.scale = round_scale<QuantFormat>(fits[0].step, splat(0.5F));
      block.minimum = round_scale<QuantFormat>(-fits[0].offset, splat(0.5F));
    }
  }
}

// Counts the error of a large weight more than that of a small one, as ggml does for the types with sub-scales. Models
// suffer more from the clipped outliers of an even fit than they gain from its smaller error. Lanes that are not
// `is_fresh` are weighted evenly.
template <class QuantFormat>
class MagnitudeImportance {
 public:
  LORABAKE_INLINE MagnitudeImportance(const F (&targets)[QuantFormat::kWeights], I is_fresh) {
    constexpr int kCount = QuantFormat::kSubBlockWeights;
    for (int first = 0; first < QuantFormat::kWeights; first += kCount) {
      F squares = {};
      for (int i = first; i < first + kCount; ++i) squares += targets[i] * targets[i];
      const F inverse_size = divide_or_zero(splat(1), sqrt(squares * (1.0F / kCount)));
      for (int i = first; i < first + kCount; ++i) {
        const F size = abs(targets[i]) * inverse_size;
        weights_[i] = is_fresh ? (Block<QuantFormat>::kHasMinimum ? 1.0F + size : 0.25F + size * size) : splat(1);
      }
    }
  }

  LORABAKE_INLINE F weight(int column) const { return weights_[column]; }

 private:
  F weights_[QuantFormat::kWeights];
};

// Replaces the block by the quantization of its values plus `delta`.
template <class QuantFormat, class Importance>
LORABAKE_RULE void requantize(Block<QuantFormat>& block, const F (&delta)[QuantFormat::kWeights],
                              const Importance& importance) {
  F targets[QuantFormat::kWeights];
  block.values(targets);
  for (int i = 0; i < QuantFormat::kWeights; ++i) targets[i] += delta[i];
  if constexpr (Importance::kIsUniform && QuantFormat::kWeights == 256) {
    choose_scales(block, targets, MagnitudeImportance<QuantFormat>(targets, block.scale == 0.0F));
  } else {
    choose_scales(block, targets, importance);
  }
  for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    const F inverse_step = divide_or_zero(splat(1), block.step(sub_block));
    const F offset = block.offset(sub_block);
    for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
      block.quant[i] = nearest_quant<typename QuantFormat::Quants>((targets[i] + offset) * inverse_step);
    }
  }
}

}  // namespace lorabake::LORABAKE_ISA
