// Rounding "auto", which picks a rule for each block by the size of its change. docs/rounding.md has the reasons and
// the measurements.
#pragma once

#include "quant/rounding/fixed_point.h"
#include "quant/rounding/requantize.h"
#include "quant/rounding/small_delta.h"
#include "quant/rounding/stochastic.h"

namespace lorabake::LORABAKE_ISA {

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

// The block that is stored as `words`, with the change in its chosen lanes: a small one by SmallDeltaRounder, or
// stochastically where that fails, and a large one by requantizing. The other lanes are spoilt.
template <class QuantFormat, class Importance>
LORABAKE_RULE CodedBlock<QuantFormat> rounded_by_delta_size(const U* words, const F (&delta)[QuantFormat::kWeights],
                                                            I chosen, const Rng& rng, const Importance& importance,
                                                            bool is_unamplified) {
  auto block = CodedBlock<QuantFormat>::of(words);
  init_zero_sub_scales(block);
  SmallDeltaRounder<QuantFormat, Importance> rounder(block, delta, rng, importance, is_unamplified);
  const I is_large = chosen & rounder.is_large();
  const I is_saturated = chosen & ~is_large & rounder.is_saturated();
  if (any(chosen & ~(is_large | is_saturated))) rounder.apply(block, rng);
  if (any(is_saturated)) block.blend(is_saturated, rounded_stochastically<QuantFormat>(words, delta, rng));
  if (any(is_large)) {
    Block<QuantFormat> requantized;
    requantized.unpack(words);
    requantize(requantized, delta, importance);
    block.blend(is_large, requantized.coded());
  }
  return block;
}

}  // namespace lorabake::LORABAKE_ISA
