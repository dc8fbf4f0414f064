// Rounds a change that is small beside the quantization step.
//
// The scales apply what they can (scale_update.h). The quants flip to a neighbour at random, with probabilities
// proportional to the change, and one gain for the block makes up for those that cannot or should not flip. So on
// average <result − weight, change> = <change, change> in every block.
#pragma once

#include "quant/rounding/scale_update.h"
#include "quant/rounding/sharpen.h"

namespace lorabake::LORABAKE_ISA {

// Sets each sub-scale of 0 to 1, with the quants that keep its values, so that the sub-block can change.
template <class QuantFormat>
LORABAKE_INLINE void init_zero_sub_scales(CodedBlock<QuantFormat>& block) {
  if constexpr (CodedBlock<QuantFormat>::kHasSubScales) {
    using Quants = typename QuantFormat::Quants;
    const U zeros = (Quants::code_of(round_to_quant<Quants>(F{}, splat(0.5F))) ^ Quants::kSignBit) * kEachByte;
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const I is_zero = block.sub_scale[sub_block] == 0.0F;
      if (!any(is_zero)) continue;
      block.sub_scale[sub_block] = is_zero ? splat(1) : block.sub_scale[sub_block];
      U* quads = block.quads + sub_block * QuantFormat::kSubBlockWeights / 4;
      for (int j = 0; j < QuantFormat::kSubBlockWeights / 4; ++j) quads[j] = is_zero ? zeros : quads[j];
    }
  }
}

// Measures a change against a block's scales when it is made; `apply` then rounds the change in.
template <class QuantFormat, class Importance>
class SmallDeltaRounder {
 public:
  LORABAKE_INLINE SmallDeltaRounder(const CodedBlock<QuantFormat>& block, const F (&delta)[QuantFormat::kWeights],
                                    const Importance& importance, bool is_unamplified)
      : delta_(delta), importance_(importance), is_unamplified_(is_unamplified) {
    const F pivot = pivot_of(block);
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block)
      measure_sub_block(block, sub_block, pivot);
  }

  // The mean magnitude of the change, in quantization steps. NaN for a block with no scale.
  LORABAKE_INLINE F mean_steps() const { return abs_sum_ / (kSpacing * QuantFormat::kSubBlockWeights * step_sum_); }

  // Rounds the change into the block. Returns the lanes where that fails, because too much of the change lies with
  // quants that cannot flip.
  LORABAKE_INLINE I apply(CodedBlock<QuantFormat>& block, const Rng& rng) {
    const I overflows = overflows_too_far(block);
    const F lost = split_delta(block, rng);
    const F share = sharpness();
    if (!Quants::kIsUniform || !Importance::kIsUniform || any((share > 0.0F) | (furthest_squared_ > kAlmostOne))) {
      finish_moves(block, share, rng);
    }
    if constexpr (Quants::kIsUniform) add_moves(block, rng);
    return overflows | (lost > kMaxLost * delta_squares_);
  }

 private:
  using Quants = typename QuantFormat::Quants;
  static constexpr float kSpacing = kQuantSpacing<Quants>;
  static constexpr int kSubBlockQuads = QuantFormat::kSubBlockWeights / 4;
  static constexpr float kAlmostOne = 1 - 0x1p-14F;
  static constexpr float kMaxGain = 4;
  static constexpr float kMaxLost = Importance::kIsUniform ? 0.02F : 0.5F;
  // Sharpening begins where the change passes either of these, and is complete at twice as much.
  static constexpr float kSharpenFromRelativeSize = 0.014F;
  static constexpr float kSharpenFromSteps = 0.15F;

  // Without a step, any change overflows.
  LORABAKE_INLINE static F inverse_of(F step) { return step == 0.0F ? splat(0x1p40F) : 1.0F / step; }

  // An end of the quants, less `pivot`. Where a quant is at that end, it is the very number that `quant_in` gives.
  LORABAKE_INLINE static F end_from(float end, F pivot) {
    if constexpr (Quants::kIsUniform) return (end + Quants::kZeroCode) - (Quants::kZeroCode + pivot);
    return end - pivot;
  }

  LORABAKE_INLINE void measure_sub_block(const CodedBlock<QuantFormat>& block, int sub_block, F pivot) {
    const F step = block.step(sub_block);
    const F inverse_step = inverse_of(step);
    const F lowest = end_from(Quants::kMin, pivot);
    const F highest = end_from(Quants::kMax, pivot);
    SubBlockSums sums = {};
    for (int j = sub_block * kSubBlockQuads; j < (sub_block + 1) * kSubBlockQuads; ++j) {
      const U quad = block.quads[j];
      LORABAKE_UNROLL(4)
      for (int k = 0; k < 4; ++k) {
        const int i = 4 * j + k;
        const F x = delta_[i] * inverse_step;
        const F v = block.quant_in(quad, k, pivot);
        const F clamped = min(max(x, lowest - v), highest - v);
        const F move = clamped * importance_.flip_probability(i, abs(x) * (1 / kSpacing));
        const float w = importance_.weight(i);
        moves_[i] = move;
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
    }
    // Member by member, or GCC keeps them in memory and copies them with a slow string instruction.
    sums_[sub_block] = {
        sums.squares,  sums.weighted_squares,   sums.abs_sum,   sums.weighted_abs_sum,   sums.clamped_dot,
        sums.flip_dot, sums.important_flip_dot, sums.quant_dot, sums.weighted_quant_dot, sums.weighted_norm};
    clamped_away_ = max(clamped_away_, sums.squares - sums.clamped_dot);
    abs_sum_ += sums.abs_sum * abs(step);
    step_sum_ += abs(step);
    delta_squares_ += sums.squares * step * step;
    weighted_delta_squares_ += sums.weighted_squares * step * step;
    weighted_base_squares_ += sums.weighted_norm * step * step;
  }

  // Clamping is accepted until its error is that of new scales.
  LORABAKE_INLINE I overflows_too_far(const CodedBlock<QuantFormat>& block) const {
    constexpr float kMaxSquaredOverflow = kSpacing * kSpacing * QuantFormat::kWeights / 32;
    if (!any(clamped_away_ > 0.5F * kMaxSquaredOverflow)) return I{};
    F quants[QuantFormat::kWeights];
    block.get_quants(quants);
    F overflow = {};
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F inverse_step = inverse_of(block.step(sub_block));
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
        const F target = quants[i] + delta_[i] * inverse_step;
        overflow = max(overflow, max(target - Quants::kMax, Quants::kMin - target));
      }
    }
    return overflow * overflow > kMaxSquaredOverflow;
  }

  // Updates the scales, and sets the rates to what remains. Returns the part of Σ change² that neither applies.
  LORABAKE_INLINE F split_delta(CodedBlock<QuantFormat>& block, const Rng& rng) {
    F needed = {};
    F flip_dot = {};
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const SubBlockSums& sums = sums_[sub_block];
      const F step = block.step(sub_block);
      const F growth = grow_step(block, sub_block, sums, best_growth<Quants>(sums, is_unamplified_), rng);
      const F remainder = max(1.0F - growth * sums.quant_dot / sums.squares, F{});
      if constexpr (!Importance::kIsUniform) {
        // The scale serves the important columns first, and they must not get their change a second time.
        applied_by_scale_[sub_block] =
            clamp(1.0F - (1.0F - growth * sums.weighted_quant_dot / sums.weighted_squares) / remainder, 0, 1);
      }
      rates_[sub_block] = remainder * divide_or_zero(step, block.step(sub_block));
      needed += remainder * step * step * sums.squares;
      flip_dot += remainder * step * step *
                  (Importance::kIsUniform ? sums.flip_dot
                                          : sums.flip_dot - applied_by_scale_[sub_block] * sums.important_flip_dot);
    }
    const F gain = min(divide_or_zero(needed, flip_dot), splat(kMaxGain));
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      rates_[sub_block] *= gain;
      furthest_squared_ = max(furthest_squared_, rates_[sub_block] * rates_[sub_block] * sums_[sub_block].squares);
    }
    return needed - gain * flip_dot;
  }

  // For all but light changes: multiplies the rates in, and sharpens. Then uniform quants' moves are clamped, and the
  // others' are made.
  LORABAKE_OUTLINE void finish_moves(CodedBlock<QuantFormat>& block, F share, const Rng& rng) {
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F rate = rates_[sub_block];
      rates_[sub_block] = splat(1);
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
        moves_[i] *= Importance::kIsUniform
                         ? rate
                         : rate - rate * applied_by_scale_[sub_block] * importance_.importance_share(i);
      }
    }
    constexpr float kBias = kQuantBias<Quants>;
    F quants[QuantFormat::kWeights];
    block.get_quants(quants, kBias);
    if (any(share > 0.0F)) sharpen(block, quants, delta_, share, moves_);
    for (int i = 0; i < QuantFormat::kWeights; ++i) {
      if constexpr (Quants::kIsUniform) {  // just short of the ends, since a tie may be rounded either way
        moves_[i] = min(max(moves_[i], (Quants::kMin + kBias - quants[i]) * kAlmostOne),
                        (Quants::kMax + kBias - quants[i]) * kAlmostOne);
      } else {
        quants[i] = round_to_quant<Quants>(quants[i] + moves_[i], rng[i]);
      }
    }
    if constexpr (!Quants::kIsUniform) block.set_quants(quants);
  }

  // Rounds each move stochastically, and adds it to its code, which must have room for it. The sum of a move and a
  // random number is in units of 2^-32; adding kRounder leaves its nearest whole step in the low bits.
  LORABAKE_INLINE void add_moves(CodedBlock<QuantFormat>& block, const Rng& rng) const {
    constexpr float kRounder = 0x1.8p55F;
    for (int sub_block = 0, j = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F rate = rates_[sub_block] * 0x1p32F;
      for (int n = 0; n < kSubBlockQuads; ++n, ++j) {
        U quad = block.quads[j] - bits_of(splat(kRounder)) * kEachByte;
        LORABAKE_UNROLL(4)
        for (int k = 0; k < 4; ++k)
          quad += bits_of(moves_[4 * j + k] * rate + rng.centred(4 * j + k) + kRounder) << 8U * k;
        block.quads[j] = quad;
      }
    }
  }

  // How far to go from stochastic flips (0) towards deterministic ones (1). A light adapter acts through a few columns,
  // and any bias among them shows. A larger change brings so many flips that their noise matters more. Where
  // a bias is what is to be feared, only the steps count.
  LORABAKE_INLINE F sharpness() const {
    const F relative_size =
        is_unamplified_ ? F{} : sqrt(divide_or_zero(weighted_delta_squares_, weighted_base_squares_));
    return clamp(max(relative_size * (1 / kSharpenFromRelativeSize), mean_steps() * (1 / kSharpenFromSteps)) - 1.0F, 0,
                 1);
  }

  const F (&delta_)[QuantFormat::kWeights];
  const Importance& importance_;
  bool is_unamplified_;
  SubBlockSums sums_[QuantFormat::kSubBlocks];
  // Each quant's expected move, in steps, is its entry here times its sub-block's rate.
  F moves_[QuantFormat::kWeights];
  F rates_[QuantFormat::kSubBlocks];
  F applied_by_scale_[QuantFormat::kSubBlocks];  // only with importance
  F furthest_squared_ = {};                      // at least that of any move
  F clamped_away_ = {};            // at least the square of how far any target lies beyond the end quants, in steps
  F abs_sum_ = {};                 // Σ |change|
  F step_sum_ = {};                // Σ |step|, over the sub-blocks
  F delta_squares_ = {};           // Σ change²
  F weighted_delta_squares_ = {};  // Σ w·change²
  F weighted_base_squares_ = {};   // Σ w·weight²
};

}  // namespace lorabake::LORABAKE_ISA
