// ggml's quantization of the types that need no search, to the bit: the extreme weights set the scale.
#pragma once

#include "quant/rounding/block.h"

namespace lorabake::LORABAKE_ISA {

template <class QuantFormat>
concept ScaledByExtremes = QuantFormat::kSubBlocks == 1 && QuantFormat::Quants::kIsUniform;

// The scale and minimum are left unrounded, since ggml chooses the quants before it rounds them to f16.
template <ScaledByExtremes QuantFormat>
LORABAKE_RULE void quantize_nearest(Block<QuantFormat>& block, const F (&values)[QuantFormat::kWeights]) {
  using Quants = typename QuantFormat::Quants;
  constexpr bool kIsSymmetric = Quants::kMin == -Quants::kMax;
  // Of two that tie, ggml keeps the first, down to the sign of a zero. MinMax would keep the last.
  F extreme = {};
  F least = values[0];
  F greatest = values[0];
  for (const F value : values) {
    extreme = abs(value) > abs(extreme) ? value : extreme;
    least = min(value, least);
    greatest = max(value, greatest);
  }
  if constexpr (Block<QuantFormat>::kHasMinimum) {
    block.scale = (greatest - least) / Quants::kMax;
    block.minimum = least;
  } else {
    block.scale = kIsSymmetric ? abs(extreme) / Quants::kMax : extreme / Quants::kMin;
    block.minimum = F{};
  }

  constexpr float kJustUnderHalf = 0x1.fffffep-2F;  // adding 0.5 would carry this very number up to 1
  const F inverse_scale = divide_or_zero(splat(1), block.scale);
  for (int i = 0; i < QuantFormat::kWeights; ++i) {
    // Clamping first also keeps the product and the sum from being fused, which would move some ties.
    const F position = clamp((values[i] - block.minimum) * inverse_scale, Quants::kMin, Quants::kMax);
    block.quant[i] = kIsSymmetric ? with_sign_of(position, floor(abs(position) + kJustUnderHalf))
                                  : floor(position + (0.5F - Quants::kMin)) + Quants::kMin;
  }
}

}  // namespace lorabake::LORABAKE_ISA
