// Rounding "auto", which picks a rule for each block by the size of its change. docs/rounding.md has the reasons and
// the measurements.
#pragma once

#include "quant/rounding/requantize.h"
#include "quant/rounding/small_delta.h"
#include "quant/rounding/stochastic.h"

namespace lorabake::LORABAKE_ISA {

// From this mean change on, in quantization steps, rounding to nearest loses none of it.
inline constexpr float kLargeDeltaSteps = 0.5F;
// A greater change is refused. No f16 scale reaches so far, and far beyond it the squares in the search for scales
// overflow, so that it would choose zeros.
inline constexpr float kMaxBlockDelta = 1e9F;

// The block that is stored as `words`, with the change.
template <class QuantFormat>
LORABAKE_INLINE CodedBlock<QuantFormat> rounded_stochastically(const U* words, const F (&delta)[QuantFormat::kWeights],
                                                               const Rng& rng) {
  Block<QuantFormat> block;
  block.unpack(words);
  round_stochastically(block, delta, rng);
  return block.coded();
}

// Rounds `delta` into the block: a small one by SmallDeltaRounder, or stochastically where that fails, and a large one
// by requantizing. `words` are the block as it was stored. The rare paths unpack them again, which spares the usual one
// a copy.
template <class QuantFormat, class Importance>
LORABAKE_RULE void round_by_delta_size(CodedBlock<QuantFormat>& block, const U* words,
                                       const F (&delta)[QuantFormat::kWeights], const Rng& rng,
                                       const Importance& importance, bool is_unamplified) {
  init_zero_sub_scales(block);
  SmallDeltaRounder<QuantFormat, Importance> rounder(block, delta, importance, is_unamplified);
  const I is_large = ~(rounder.mean_steps() < kLargeDeltaSteps);
  const I is_saturated = any(~is_large) ? rounder.apply(block, rng) & ~is_large : I{};
  if (any(is_saturated)) block.blend(is_saturated, rounded_stochastically<QuantFormat>(words, delta, rng));
  if (any(is_large)) {
    Block<QuantFormat> requantized;
    requantized.unpack(words);
    requantize(requantized, delta, importance);
    block.blend(is_large, requantized.coded());
  }
}

// The same, with the relative importance of the block's columns, or null.
template <class QuantFormat>
LORABAKE_RULE void round_auto(CodedBlock<QuantFormat>& block, const U* words, const F (&delta)[QuantFormat::kWeights],
                              const Rng& rng, const float* importance, bool is_unamplified) {
  if (importance == nullptr) {
    round_by_delta_size(block, words, delta, rng, UniformImportance{}, is_unamplified);
  } else {
    round_by_delta_size(block, words, delta, rng, ColumnImportance<QuantFormat::kWeights>(importance), is_unamplified);
  }
}

}  // namespace lorabake::LORABAKE_ISA
