// Choosing a block's scales, and making them numbers that its type can store.
#pragma once

#include "quant/rounding/block.h"
#include "quant/rounding/rng.h"

namespace lorabake::LORABAKE_ISA {

// The distance between the storable scales around `scale`.
template <class QuantFormat>
LORABAKE_INLINE F scale_step_at(F scale) {
  if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kF16) return F16::step_at(scale);
  if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE4M3PerSubBlock) return 0.5F * E4M3::step_at(2.0F * scale);
  return max(from_bits(bits_of(scale) & 0x7F800000U), splat(0x1p-126F));
}

template <class QuantFormat>
LORABAKE_INLINE F round_scale_up(F scale) {
  const F step = scale_step_at<QuantFormat>(scale);
  return ceil(scale / step) * step;
}

template <class QuantFormat>
LORABAKE_INLINE F round_scale(F scale, F random) {
  const F step = scale_step_at<QuantFormat>(scale);
  const F below = floor(scale / step);
  return (scale / step - below > random ? below + 1.0F : below) * step;
}

// Rounds the block's scales to storable ones. A value is a product of scale and quant, so rounding each without bias,
// and independently, leaves it without bias.
template <class QuantFormat>
LORABAKE_INLINE void round_scales_stochastically(Scales<QuantFormat>& block, const Rng& rng) {
  if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE4M3PerSubBlock) {
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      block.sub_scale[sub_block] = round_scale<QuantFormat>(block.step(sub_block), rng[kScaleRngOffset + sub_block]);
    }
    block.scale = splat(1);
  } else {
    block.scale = round_scale<QuantFormat>(block.scale, rng[kScaleRngOffset]);
    if constexpr (Block<QuantFormat>::kHasMinimum)
      block.minimum = round_scale<QuantFormat>(block.minimum, rng[kScaleRngOffset + 1]);
  }
}

// The least and the greatest value in each sub-block.
template <class QuantFormat>
struct MinMax {
  F least[QuantFormat::kSubBlocks];
  F greatest[QuantFormat::kSubBlocks];

  LORABAKE_INLINE explicit MinMax(const F (&values)[QuantFormat::kWeights]) {
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      F low = values[i];
      F high = values[i];
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
        low = min(low, values[i]);
        high = max(high, values[i]);
      }
      least[sub_block] = low;
      greatest[sub_block] = high;
    }
  }
};

// Sets `factor` and `multiples` so that each product is at least as large as `needed`, with its sign.
template <class QuantFormat>
LORABAKE_INLINE void quantize_scales_up(const F (&needed)[QuantFormat::kSubBlocks], F& factor,
                                        F (&multiples)[QuantFormat::kSubBlocks]) {
  constexpr float kMax = QuantFormat::ScaleQuants::kMax;
  F largest = {};
  for (const F value : needed) largest = max(largest, abs(value));
  factor = round_scale_up<QuantFormat>(largest / kMax);
  for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    multiples[sub_block] =
        with_sign_of(needed[sub_block], min(ceil(divide_or_zero(abs(needed[sub_block]), factor)), splat(kMax)));
  }
}

// Sets storable minimums under which no sub-block's least value is clamped.
template <class QuantFormat>
LORABAKE_INLINE void fit_minimum_to_range(Scales<QuantFormat>& block, const MinMax<QuantFormat>& range) {
  if constexpr (Block<QuantFormat>::kHasSubScales) {
    F offsets[QuantFormat::kSubBlocks];
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
      offsets[sub_block] = max(-range.least[sub_block], F{});
    quantize_scales_up<QuantFormat>(offsets, block.minimum, block.sub_minimum);
  } else {
    block.minimum = -round_scale_up<QuantFormat>(-range.least[0]);
  }
}

// The smallest step whose quants reach from `least` to `greatest`. Where the quants reach further below zero than
// above it, a negative step may be the smaller one.
template <class Quants>
LORABAKE_INLINE F step_for_range(F least, F greatest) {
  if constexpr (Quants::kMin == 0) return max(greatest / Quants::kMax, F{});
  const F positive = max(least / Quants::kMin, greatest / Quants::kMax);
  if constexpr (Quants::kMin == -Quants::kMax) return positive;
  const F negative = max(-greatest / Quants::kMin, -least / Quants::kMax);
  return positive <= negative ? positive : -negative;
}

// Sets the tightest storable scales under which none of `targets` is clamped.
template <class QuantFormat>
LORABAKE_RULE void fit_scales_to_range(Scales<QuantFormat>& block, const F (&targets)[QuantFormat::kWeights]) {
  const MinMax<QuantFormat> range(targets);
  if constexpr (Block<QuantFormat>::kHasMinimum) fit_minimum_to_range(block, range);
  F steps[QuantFormat::kSubBlocks];
  for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    steps[sub_block] = step_for_range<typename QuantFormat::Quants>(
        range.least[sub_block], range.greatest[sub_block] + block.offset(sub_block));
  }
  if constexpr (Block<QuantFormat>::kHasSubScales) {
    quantize_scales_up<QuantFormat>(steps, block.scale, block.sub_scale);
  } else if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE4M3PerSubBlock) {
    block.scale = splat(1);
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
      block.sub_scale[sub_block] = round_scale_up<QuantFormat>(steps[sub_block]);
  } else {
    block.scale = with_sign_of(steps[0], round_scale_up<QuantFormat>(abs(steps[0])));
  }
}

}  // namespace lorabake::LORABAKE_ISA
