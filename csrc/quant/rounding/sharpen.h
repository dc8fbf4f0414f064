// Sharpens stochastic rounding towards rounding to nearest: only the quants that have furthest to go flip.
//
// The moves are multiplied by a gain and rounded to nearest, with the gain at which the block keeps as much of the
// change as the moves themselves would. That has about half the noise of random flips, and the gain tends to 1 as
// the change grows. The price is a bias towards the columns that change most.
#pragma once

#include "quant/rounding/block.h"

namespace lorabake::LORABAKE_ISA {

// Among 64 quants or more, a move that was clamped once all but never passes the end again. Then the quant is not
// needed.
template <class Quants>
inline constexpr bool kEndsAreFar = Quants::kIsUniform && Quants::kMax - Quants::kMin >= 63;

template <class Quants>
LORABAKE_INLINE F nearest_move(F quant, F move) {
  if constexpr (kEndsAreFar<Quants>) return nearest(move);
  return nearest_quant<Quants>(quant + move) - quant;
}

// One gain that keeps too little and one that keeps enough.
struct Gains {
  F low;
  F high;
  F high_share;  // in the mixture of the two that keeps exactly what is wanted
  I are_found;
};

// Bisects 1 / gain. kept_at(gain) is what the moves keep when they are multiplied by it and rounded.
template <class Kept>
LORABAKE_INLINE Gains find_gains(F wanted, Kept kept_at) {
  constexpr int kHalvings = 6;
  F low_gain = {};
  F low_kept = {};
  F high_gain = {};
  F high_kept = {};
  F inverse = splat(0.75F);
  float stride = 0.375F;
  for (int halving = 0; halving < kHalvings; ++halving, stride /= 2) {
    const F gain = 1.0F / inverse;
    const F kept = kept_at(gain);
    const I is_enough = kept >= wanted;
    low_gain = is_enough ? low_gain : gain;
    low_kept = is_enough ? low_kept : kept;
    high_gain = is_enough ? gain : high_gain;
    high_kept = is_enough ? kept : high_kept;
    inverse += is_enough ? splat(stride) : splat(-stride);
  }
  return {low_gain, high_gain, divide_or_zero(wanted - low_kept, high_kept - low_kept), high_kept > low_kept};
}

// <result − weight, change>, if each quant moves by `move_of(i)`.
template <class QuantFormat, class Move>
LORABAKE_INLINE F kept_by(const Scales<QuantFormat>& block, const F (&delta)[QuantFormat::kWeights], Move move_of) {
  F kept = {};
  for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    F sums[4] = {};  // so that none waits for the last
    for (int n = 0; n < QuantFormat::kSubBlockWeights; n += 4, i += 4) {
      LORABAKE_UNROLL(4)
      for (int k = 0; k < 4; ++k) sums[k] += move_of(i + k) * delta[i + k];
    }
    kept += (sums[0] + sums[1] + (sums[2] + sums[3])) * block.step(sub_block);
  }
  return kept;
}

// Interpolates `moves`, in steps, towards whole numbers: not at all for a `sharpness` of 0, and fully for 1.
template <class QuantFormat>
LORABAKE_OUTLINE void sharpen(const Scales<QuantFormat>& block, const F (&quants)[QuantFormat::kWeights],
                              const F (&delta)[QuantFormat::kWeights], F sharpness, F (&moves)[QuantFormat::kWeights]) {
  using Quants = typename QuantFormat::Quants;
  const Gains gains = find_gains(kept_by(block, delta, [&](int i) { return moves[i]; }), [&](F gain) {
    return kept_by(block, delta, [&](int i) { return nearest_move<Quants>(quants[i], gain * moves[i]); });
  });
  sharpness = gains.are_found ? sharpness : F{};
  for (int i = 0; i < QuantFormat::kWeights; ++i) {
    const F low = nearest_move<Quants>(quants[i], gains.low * moves[i]);
    const F high = nearest_move<Quants>(quants[i], gains.high * moves[i]);
    moves[i] += sharpness * (low + gains.high_share * (high - low) - moves[i]);
  }
}

}  // namespace lorabake::LORABAKE_ISA
