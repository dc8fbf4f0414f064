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
LORABAKE_INLINE void init_zero_sub_scales(Block<QuantFormat>& block) {
  if constexpr (Block<QuantFormat>::kHasSubScales) {
    const F zero = round_to_quant<typename QuantFormat::Quants>(F{}, splat(0.5F));
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const I is_zero = block.sub_scale[sub_block] == 0.0F;
      if (!any(is_zero)) continue;
      block.sub_scale[sub_block] = is_zero ? splat(1) : block.sub_scale[sub_block];
      F* quants = block.quant + sub_block * QuantFormat::kSubBlockWeights;
      for (int i = 0; i < QuantFormat::kSubBlockWeights; ++i) quants[i] = is_zero ? zero : quants[i];
    }
  }
}

// Measures a change against a block's scales when it is made; `apply` then rounds the change in.
template <class QuantFormat, class Importance>
class SmallDeltaRounder {
 public:
  LORABAKE_INLINE SmallDeltaRounder(const Block<QuantFormat>& block, const F (&delta)[QuantFormat::kWeights],
                                    const Importance& importance, bool are_rows_alike)
      : delta_(delta), importance_(importance), are_rows_alike_(are_rows_alike) {
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) measure_sub_block(block, sub_block);
  }

  // The mean magnitude of the change, in quantization steps. NaN for a block with no scale.
  LORABAKE_INLINE F mean_steps() const { return abs_sum_ / (kSpacing * QuantFormat::kSubBlockWeights * step_sum_); }

  // Rounds the change into the block. Returns the lanes where that fails, because too much of the change lies with
  // quants that cannot flip.
  LORABAKE_INLINE I apply(Block<QuantFormat>& block, const Rng& rng) {
    const F lost = split_delta(block, rng);
    if (const F share = sharpness(); any(share > 0.0F)) sharpen(block, delta_, share, moves_);
    for (int i = 0; i < QuantFormat::kWeights; ++i) {
      block.quant[i] = round_to_quant<Quants>(block.quant[i] + moves_[i], rng[i]);
    }
    // Clamping is accepted until its error is that of new scales.
    constexpr float kMaxSquaredOverflow = kSpacing * kSpacing * QuantFormat::kWeights / 32;
    return (overflow_ * overflow_ > kMaxSquaredOverflow) | (lost > kMaxLost * delta_squares_);
  }

 private:
  using Quants = typename QuantFormat::Quants;
  static constexpr float kSpacing = kQuantSpacing<Quants>;
  static constexpr float kMaxGain = 4;
  static constexpr float kMaxLost = Importance::kIsUniform ? 0.02F : 0.5F;
  // Sharpening begins where the change passes either of these, and is complete at twice as much.
  static constexpr float kSharpenFromRelativeSize = 0.014F;
  static constexpr float kSharpenFromSteps = 0.15F;

  LORABAKE_INLINE void measure_sub_block(const Block<QuantFormat>& block, int sub_block) {
    const F step = block.step(sub_block);
    // Without a step, any change overflows.
    const F inverse_step = step == 0.0F ? splat(0x1p40F) : 1.0F / step;
    const F pivot = pivot_of(block);
    SubBlockSums& sums = sums_[sub_block];
    F overflow = overflow_;
    for (int i = sub_block * QuantFormat::kSubBlockWeights; i < (sub_block + 1) * QuantFormat::kSubBlockWeights; ++i) {
      const F x = delta_[i] * inverse_step;
      const F quant = block.quant[i];
      const F clamped = min(max(x, Quants::kMin - quant), Quants::kMax - quant);
      const F move = clamped * importance_.flip_probability(i, abs(x) * (1 / kSpacing));
      const F v = Block<QuantFormat>::kHasMinimum ? quant - pivot : quant;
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
    abs_sum_ += sums.abs_sum * abs(step);
    step_sum_ += abs(step);
    delta_squares_ += sums.squares * step * step;
    weighted_delta_squares_ += sums.weighted_squares * step * step;
    weighted_base_squares_ += sums.weighted_norm * step * step;
  }

  // Updates the scales, and sets the moves to what remains. Returns the part of Σ change² that neither applies.
  LORABAKE_INLINE F split_delta(Block<QuantFormat>& block, const Rng& rng) {
    F rates[QuantFormat::kSubBlocks];
    F applied_by_scale[QuantFormat::kSubBlocks] = {};
    F needed = {};
    F flip_dot = {};
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const SubBlockSums& sums = sums_[sub_block];
      const F step = block.step(sub_block);
      const F growth = grow_step(block, sub_block, sums, best_growth<Quants>(sums, are_rows_alike_), rng);
      const F remainder = max(1.0F - growth * sums.quant_dot / sums.squares, F{});
      if constexpr (!Importance::kIsUniform) {
        // The scale serves the important columns first, and they must not get their change a second time.
        applied_by_scale[sub_block] =
            clamp(1.0F - (1.0F - growth * sums.weighted_quant_dot / sums.weighted_squares) / remainder, 0, 1);
      }
      rates[sub_block] = remainder * divide_or_zero(step, block.step(sub_block));
      needed += remainder * step * step * sums.squares;
      flip_dot += remainder * step * step * (sums.flip_dot - applied_by_scale[sub_block] * sums.important_flip_dot);
    }
    const F gain = min(divide_or_zero(needed, flip_dot), splat(kMaxGain));
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F rate = gain * rates[sub_block];
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
        moves_[i] *=
            Importance::kIsUniform ? rate : rate - rate * applied_by_scale[sub_block] * importance_.importance_share(i);
      }
    }
    return needed - gain * flip_dot;
  }

  // How far to go from stochastic flips (0) towards deterministic ones (1). A light adapter acts through a few columns,
  // and any bias among them shows. A larger change brings so many flips that their noise matters more. Where
  // the rows are alike, inputs run in few directions and noise is cheap, so only the steps count.
  LORABAKE_INLINE F sharpness() const {
    const F relative_size =
        are_rows_alike_ ? F{} : sqrt(divide_or_zero(weighted_delta_squares_, weighted_base_squares_));
    return clamp(max(relative_size * (1 / kSharpenFromRelativeSize), mean_steps() * (1 / kSharpenFromSteps)) - 1.0F, 0,
                 1);
  }

  const F (&delta_)[QuantFormat::kWeights];
  const Importance& importance_;
  bool are_rows_alike_;
  SubBlockSums sums_[QuantFormat::kSubBlocks];
  F moves_[QuantFormat::kWeights];  // each quant's expected move, in steps
  F overflow_ = {};                 // the furthest that a target lies beyond the end quants, in steps
  F abs_sum_ = {};                  // Σ |change|
  F step_sum_ = {};                 // Σ |step|, over the sub-blocks
  F delta_squares_ = {};            // Σ change²
  F weighted_delta_squares_ = {};   // Σ w·change²
  F weighted_base_squares_ = {};    // Σ w·weight²
};

}  // namespace lorabake::LORABAKE_ISA
