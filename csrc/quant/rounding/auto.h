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

// Rounds the change into the chosen lanes of the block that is stored as `words`.
template <class QuantFormat>
LORABAKE_OUTLINE void round_stochastically(CodedBlock<QuantFormat>& block, const U* words,
                                           const F (&delta)[QuantFormat::kWeights], I chosen, const Rng& rng) {
  Block<QuantFormat> rounded;
  rounded.unpack(words);
  round_stochastically(rounded, delta, rng);
  block.blend(chosen, rounded.coded());
}

// The same for "auto": a small one by SmallDeltaRounder, or
// stochastically where that fails, and a large one by requantizing. It is known to be large in the lanes `is_large`.
template <class QuantFormat, class Importance>
LORABAKE_OUTLINE void round_by_delta_size(CodedBlock<QuantFormat>& block, const U* words,
                                          const F (&delta)[QuantFormat::kWeights], I chosen, I is_large, const Rng& rng,
                                          const Importance& importance, bool is_unamplified) {
  if (any(chosen & ~is_large)) {
    auto moved = CodedBlock<QuantFormat>::of(words);
    init_zero_sub_scales(moved);
    SmallDeltaRounder<QuantFormat, Importance> rounder(moved, delta, rng, importance, is_unamplified);
    is_large |= rounder.is_large();
    const I is_saturated = chosen & ~is_large & rounder.is_saturated();
    if (const I is_moved = chosen & ~(is_large | is_saturated); any(is_moved)) {
      rounder.apply(moved, rng);
      block.blend(is_moved, moved);
    }
    if (any(is_saturated)) round_stochastically(block, words, delta, is_saturated, rng);
  }
  if (!any(chosen & is_large)) return;
  Block<QuantFormat> requantized;
  requantized.unpack(words);
  requantize(requantized, delta, importance);
  block.blend(chosen & is_large, requantized.coded());
}

}  // namespace lorabake::LORABAKE_ISA
