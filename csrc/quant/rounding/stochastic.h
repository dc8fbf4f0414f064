// Stochastic rounding of a block: its mean is exactly weight + change, for every weight.
//
// A block keeps its scales, and each target is rounded to the quant above or below it, with the probabilities that make
// the mean right. A target outside the range of the quants would be clamped, so the scales are first widened just
// enough to hold it.
#pragma once

#include "quant/rounding/scales.h"

namespace lorabake::LORABAKE_ISA {

// Widens the scales until the range of the quants holds `targets`. Returns the lanes where that takes too much, or
// cannot be done because a scale is zero.
template <class QuantFormat>
LORABAKE_INLINE I widen_scales(Block<QuantFormat>& block, const F (&targets)[QuantFormat::kWeights]) {
  using Quants = typename QuantFormat::Quants;
  // Rounding a coarse scale is itself noisy, so those are widened less.
  constexpr float kMaxWidening = QuantFormat::kScaleFormat == ScaleFormat::kF16 ? 1.25F : 1.02F;
  const MinMax<QuantFormat> range(targets);
  I cannot_widen = {};

  if constexpr (Block<QuantFormat>::kHasMinimum) {
    F lowering = {};
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F excess = max(-block.offset(sub_block) - range.least[sub_block], F{});
      lowering = max(lowering, divide_or_zero(excess, abs(block.sub_minimum[sub_block])));
      cannot_widen |= ((excess > 0.0F) & (block.sub_minimum[sub_block] == 0.0F)) | (block.step(sub_block) < 0.0F);
    }
    block.minimum += Block<QuantFormat>::kHasSubScales ? lowering : -lowering;
  }

  F factor = splat(1);
  for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    const F step = block.step(sub_block);
    const F least = range.least[sub_block] + block.offset(sub_block);
    const F greatest = range.greatest[sub_block] + block.offset(sub_block);
    factor = max(factor, divide_or_zero(step < 0.0F ? least : greatest, step * Quants::kMax));
    if constexpr (Quants::kMin < 0)
      factor = max(factor, divide_or_zero(step < 0.0F ? greatest : least, step * Quants::kMin));
    cannot_widen |= (step == 0.0F) & ((least != 0.0F) | (greatest != 0.0F));
  }
  block.scale *= factor;
  return cannot_widen | ~(factor <= kMaxWidening);
}

template <class QuantFormat>
LORABAKE_OUTLINE void round_stochastically(Block<QuantFormat>& block, const F (&delta)[QuantFormat::kWeights],
                                           const Rng& rng) {
  F targets[QuantFormat::kWeights];
  block.values(targets);
  for (int i = 0; i < QuantFormat::kWeights; ++i) targets[i] += delta[i];

  if (const I needs_new_scales = widen_scales(block, targets); any(needs_new_scales)) {
    Scales<QuantFormat> refitted = block;
    fit_scales_to_range(refitted, targets);
    block.blend_scales(needs_new_scales, refitted);
  }
  for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    const F inverse_step = divide_or_zero(splat(1), block.step(sub_block));
    const F offset = block.offset(sub_block);
    for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
      block.quant[i] = round_to_quant<typename QuantFormat::Quants>((targets[i] + offset) * inverse_step, rng[i]);
    }
  }
  round_scales_stochastically(block, rng);
}

}  // namespace lorabake::LORABAKE_ISA
