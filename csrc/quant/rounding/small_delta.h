// Rounds a small change as delta_split.h shares it out, in f32: for any quants, and with any importance.
#pragma once

#include "quant/rounding/delta_split.h"
#include "quant/rounding/sharpen.h"

namespace lorabake::LORABAKE_ISA {

// Making one updates the block's scales; `apply` then moves its quants.
template <class QuantFormat, class Importance>
class SmallDeltaRounder {
 public:
  LORABAKE_INLINE SmallDeltaRounder(CodedBlock<QuantFormat>& block, const F (&delta)[QuantFormat::kWeights],
                                    const Rng& rng, const Importance& importance, bool is_unamplified)
      : delta_(delta), importance_(importance) {
    split_.start(is_unamplified);
    block.get_quants(quants_);
    const F pivot = pivot_of(block);
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
      split_.add(block, sub_block, measure(sub_block, inverse_of_step(block.step(sub_block)), pivot), rng);
    is_saturated_ = split_.finish() | (overflow_ * overflow_ > Split::kMaxSquaredOverflow);
  }

  LORABAKE_INLINE I is_large() const { return split_.is_large(); }
  // The lanes where too much of the change lies with quants that cannot flip.
  LORABAKE_INLINE I is_saturated() const { return is_saturated_; }

  LORABAKE_INLINE void apply(CodedBlock<QuantFormat>& block, const Rng& rng) {
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F rate = split_.rate(sub_block);
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
        moves_[i] *= Importance::kIsUniform
                         ? rate
                         : rate - rate * split_.applied_by_scale(sub_block) * importance_.importance_share(i);
      }
    }
    if (const F share = split_.sharpness(); any(share > 0.0F)) {
      F steps[QuantFormat::kSubBlocks];
      for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
        steps[sub_block] = block.step(sub_block);
      sharpen({steps, quants_, delta_, QuantFormat::kSubBlocks, QuantFormat::kSubBlockWeights},
              nearest_move_of<Quants>(), share, moves_);
    }
    for (int i = 0; i < QuantFormat::kWeights; ++i) {
      // A uniform quant's move is kept apart from it, since its size would round the last bits away.
      quants_[i] = Quants::kIsUniform ? clamp(quants_[i] + floor(moves_[i] + rng[i]), Quants::kMin, Quants::kMax)
                                      : round_to_quant<Quants>(quants_[i] + moves_[i], rng[i]);
    }
    block.set_quants(quants_);
  }

 private:
  using Quants = typename QuantFormat::Quants;
  using Split = DeltaSplit<QuantFormat, Importance>;

  LORABAKE_INLINE SubBlockSums measure(int sub_block, F inverse_step, F pivot) {
    SubBlockSums sums = {};
    F overflow = overflow_;
    for (int n = 0, i = sub_block * QuantFormat::kSubBlockWeights; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
      const F x = delta_[i] * inverse_step;
      const F v = quants_[i] - pivot;
      const F clamped = min(max(x, Quants::kMin - quants_[i]), Quants::kMax - quants_[i]);
      const F move = clamped * importance_.flip_probability(i, abs(x) * (1 / Split::kSpacing));
      const float w = importance_.weight(i);
      moves_[i] = move;
      overflow = max(overflow, abs(x - clamped));
      sums.squares += x * x;
      sums.weighted_squares += w * x * x;
      sums.abs_sum += abs(x);
      sums.weighted_abs_sum += w * abs(x);
      sums.clamped_dot += clamped * x;
      sums.flip_dot += move * x;
      if constexpr (!Importance::kIsUniform) sums.important_flip_dot += importance_.importance_share(i) * move * x;
      sums.quant_dot += v * x;
      sums.weighted_quant_dot += w * v * x;
      sums.weighted_norm += w * v * v;
    }
    overflow_ = overflow;
    return sums;
  }

  const F (&delta_)[QuantFormat::kWeights];
  const Importance& importance_;
  Split split_;
  F quants_[QuantFormat::kWeights];
  F moves_[QuantFormat::kWeights];  // in steps
  F overflow_ = {};                 // how far any target lies beyond the end quants, in steps
  I is_saturated_;
};

}  // namespace lorabake::LORABAKE_ISA
