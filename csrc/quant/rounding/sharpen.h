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

// The move to the quant that is nearest to quant + move, for each kind of quants. Formats share `sharpen` by these.
struct FreeMove {
  LORABAKE_INLINE F operator()(F /*quant*/, F move) const { return nearest(move); }
};

struct ClampedMove {
  float lowest;
  float highest;

  LORABAKE_INLINE F operator()(F quant, F move) const { return clamp(quant + nearest(move), lowest, highest) - quant; }
};

template <class Quants>
struct UnevenMove {
  LORABAKE_INLINE F operator()(F quant, F move) const { return nearest_quant<Quants>(quant + move) - quant; }
};

template <class Quants>
LORABAKE_INLINE auto nearest_move_of() {
  if constexpr (kEndsAreFar<Quants>) {
    return FreeMove{};
  } else if constexpr (Quants::kIsUniform) {
    return ClampedMove{Quants::kMin, Quants::kMax};
  } else {
    return UnevenMove<Quants>{};
  }
}

// Bisects 1 / gain, for one gain that keeps too little and one that keeps enough.
struct GainSearch {
  static constexpr int kHalvings = 6;

  LORABAKE_INLINE void start(F wanted_kept) {
    wanted = wanted_kept;
    low = high = low_kept = high_kept = F{};
    inverse = splat(0.75F);
    gain = splat(1 / 0.75F);
  }

  // `kept` is what the moves keep when they are multiplied by `gain`, and rounded.
  LORABAKE_INLINE void note(F kept, int halving) {
    const I is_enough = kept >= wanted;
    low = is_enough ? low : gain;
    low_kept = is_enough ? low_kept : kept;
    high = is_enough ? gain : high;
    high_kept = is_enough ? kept : high_kept;
    const F stride = splat(0.375F * power_of_two(-halving));
    inverse += is_enough ? stride : -stride;
    gain = 1.0F / inverse;
  }

  LORABAKE_INLINE I has_found() const { return high_kept > low_kept; }
  // In the mixture of the two that keeps exactly what is wanted.
  LORABAKE_INLINE F high_share() const { return divide_or_zero(wanted - low_kept, high_kept - low_kept); }

  F wanted;
  F gain;  // the next to try
  F inverse;
  F low;
  F low_kept;
  F high;
  F high_kept;
};

// A block of any format, with its change.
struct SharpenedBlock {
  const F* steps;
  const F* quants;
  const F* delta;
  int sub_blocks;
  int sub_block_weights;

  // <result − weight, change>, if each quant moves by `move_of(i)`.
  template <class Move>
  LORABAKE_INLINE F kept_by(Move move_of) const {
    F kept = {};
    for (int sub_block = 0, i = 0; sub_block < sub_blocks; ++sub_block) {
      F sums[4] = {};  // so that none waits for the last
      for (int n = 0; n < sub_block_weights; n += 4, i += 4) {
        LORABAKE_UNROLL(4)
        for (int k = 0; k < 4; ++k) sums[k] += move_of(i + k) * delta[i + k];
      }
      kept += (sums[0] + sums[1] + (sums[2] + sums[3])) * steps[sub_block];
    }
    return kept;
  }
};

// Interpolates `moves`, in steps, towards whole numbers: not at all for a `sharpness` of 0, and fully for 1.
template <class NearestMove>
LORABAKE_OUTLINE void sharpen(const SharpenedBlock& block, NearestMove nearest_move, F sharpness, F* __restrict moves) {
  const auto move_at = [&](int i, F gain) { return nearest_move(block.quants[i], gain * moves[i]); };
  GainSearch search;
  search.start(block.kept_by([&](int i) { return moves[i]; }));
  for (int halving = 0; halving < GainSearch::kHalvings; ++halving)
    search.note(block.kept_by([&](int i) { return move_at(i, search.gain); }), halving);
  const F high_share = search.high_share();
  sharpness = search.has_found() ? sharpness : F{};
  for (int i = 0; i < block.sub_blocks * block.sub_block_weights; ++i) {
    const F low = move_at(i, search.low);
    moves[i] += sharpness * (low + high_share * (move_at(i, search.high) - low) - moves[i]);
  }
}

}  // namespace lorabake::LORABAKE_ISA
