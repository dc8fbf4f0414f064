// Shares a change that is small beside the quantization step between a block's scales and its quants.
//
// The scales apply what they can (scale_update.h). The quants flip to a neighbour at random, with probabilities
// proportional to the change, and one gain for the block makes up for those that cannot or should not flip. So on
// average <result − weight, change> = <change, change> in every block.
//
// This needs only sums over the sub-blocks. fixed_point.h and small_delta.h find them, and make the flips.
#pragma once

#include "quant/rounding/scale_update.h"

namespace lorabake::LORABAKE_ISA {

// From this mean change on, in quantization steps, rounding to nearest loses none of it.
inline constexpr float kLargeDeltaSteps = 0.5F;

// Sets each sub-scale of 0 to 1, with the quants that keep its values, so that the sub-block can change.
template <class QuantFormat>
LORABAKE_INLINE void init_zero_sub_scales(CodedBlock<QuantFormat>& block) {
  if constexpr (CodedBlock<QuantFormat>::kHasSubScales) {
    F least = splat(1);
    for (const F sub_scale : block.sub_scale) least = min(least, abs(sub_scale));
    if (!any(least == 0.0F)) return;
    using Quants = typename QuantFormat::Quants;
    const U zeros = (Quants::code_of(round_to_quant<Quants>(F{}, splat(0.5F))) ^ Quants::kSignBit) * kEachByte;
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const I is_zero = block.sub_scale[sub_block] == 0.0F;
      block.sub_scale[sub_block] = is_zero ? splat(1) : block.sub_scale[sub_block];
      U* quads = block.quads + sub_block * QuantFormat::kSubBlockWeights / 4;
      for (int j = 0; j < QuantFormat::kSubBlockWeights / 4; ++j) quads[j] = is_zero ? zeros : quads[j];
    }
  }
}

// Without a step, any change overflows.
LORABAKE_INLINE F inverse_of_step(F step) { return step == 0.0F ? splat(0x1p40F) : 1.0F / step; }

template <class QuantFormat, class Importance>
class DeltaSplit {
 public:
  using Quants = typename QuantFormat::Quants;
  static constexpr float kSpacing = kQuantSpacing<Quants>;
  // Clamping is accepted until its error is that of new scales.
  static constexpr float kMaxSquaredOverflow = kSpacing * kSpacing * QuantFormat::kWeights / 32;

  LORABAKE_INLINE void start(bool is_unamplified) {
    is_unamplified_ = is_unamplified;
    furthest_squared_ = clamped_away_ = abs_sum_ = step_sum_ = needed_ = flip_dot_ = F{};
    delta_squares_ = weighted_delta_squares_ = weighted_base_squares_ = F{};
  }

  // Updates a sub-block's scale, and notes what remains.
  LORABAKE_INLINE void add(Scales<QuantFormat>& block, int sub_block, const SubBlockSums& sums, const Rng& rng) {
    const F step = block.step(sub_block);
    const F squared_step = step * step;
    clamped_away_ = max(clamped_away_, sums.squares - sums.clamped_dot);
    abs_sum_ += sums.abs_sum * abs(step);
    step_sum_ += abs(step);
    delta_squares_ += sums.squares * squared_step;
    if constexpr (!Importance::kIsUniform) weighted_delta_squares_ += sums.weighted_squares * squared_step;
    weighted_base_squares_ += sums.weighted_norm * squared_step;

    const auto [growth, old_to_new] =
        grow_step(block, sub_block, sums, best_growth<Quants>(sums, is_unamplified_), rng);
    const F remainder = max(1.0F - growth * share_of_growth(sums), F{});
    F flip_dot = sums.flip_dot;
    if constexpr (!Importance::kIsUniform) {
      // The scale serves the important columns first, and they must not get their change a second time.
      applied_by_scale_[sub_block] = clamp(1.0F - (1.0F - growth * weighted_share_of_growth(sums)) / remainder, 0, 1);
      flip_dot -= applied_by_scale_[sub_block] * sums.important_flip_dot;
    }
    rates_[sub_block] = remainder * old_to_new;
    furthest_squared_ = max(furthest_squared_, rates_[sub_block] * rates_[sub_block] * sums.squares);
    needed_ += remainder * squared_step * sums.squares;
    flip_dot_ += remainder * squared_step * flip_dot;
  }

  // Follows the last sub-block. Returns the lanes where too much of the change lies with quants that cannot flip.
  LORABAKE_INLINE I finish() {
    gain_ = min(divide_or_zero(needed_, flip_dot_), splat(kMaxGain));
    mean_steps_ = abs_sum_ / (kSpacing * QuantFormat::kSubBlockWeights * step_sum_);
    return needed_ - gain_ * flip_dot_ > kMaxLost * delta_squares_;
  }

  // Also true of a block with no scale.
  LORABAKE_INLINE I is_large() const { return ~(mean_steps_ < kLargeDeltaSteps); }
  // Whether a target may lie so far beyond the end quants that it is worth looking.
  LORABAKE_INLINE I may_overflow() const { return clamped_away_ > 0.5F * kMaxSquaredOverflow; }

  // A quant's expected move is its change, in the old steps, times this.
  LORABAKE_INLINE F rate(int sub_block) const { return rates_[sub_block] * gain_; }
  // With importance: the share of that to leave out in a column that dominates.
  LORABAKE_INLINE F applied_by_scale(int sub_block) const { return applied_by_scale_[sub_block]; }
  // At least the square of any move, in steps.
  LORABAKE_INLINE F furthest_squared() const { return furthest_squared_ * gain_ * gain_; }

  // How far to go from stochastic flips (0) towards deterministic ones (1). A light adapter acts through a few columns,
  // and any bias among them shows. A larger change brings so many flips that their noise matters more. Where
  // a bias is what is to be feared, only the steps count.
  LORABAKE_INLINE F sharpness() const {
    const F squares = Importance::kIsUniform ? delta_squares_ : weighted_delta_squares_;
    const F relative_size = is_unamplified_ ? F{} : sqrt(divide_or_zero(squares, weighted_base_squares_));
    return clamp(max(relative_size * (1 / kSharpenFromRelativeSize), mean_steps_ * (1 / kSharpenFromSteps)) - 1.0F, 0,
                 1);
  }

 private:
  static constexpr float kMaxGain = 4;
  static constexpr float kMaxLost = Importance::kIsUniform ? 0.02F : 0.5F;
  // Sharpening begins where the change passes either of these, and is complete at twice as much.
  static constexpr float kSharpenFromRelativeSize = 0.014F;
  static constexpr float kSharpenFromSteps = 0.15F;

  F rates_[QuantFormat::kSubBlocks];  // without the gain
  F applied_by_scale_[Importance::kIsUniform ? 1 : QuantFormat::kSubBlocks];
  F gain_;
  F mean_steps_;              // of the change's magnitude
  F furthest_squared_;        // without the gain
  F clamped_away_;            // at least the square of how far any target lies beyond the end quants, in steps
  F abs_sum_;                 // Σ |change|
  F step_sum_;                // Σ |step|, over the sub-blocks
  F delta_squares_;           // Σ change²
  F weighted_delta_squares_;  // Σ w·change²
  F weighted_base_squares_;   // Σ w·weight²
  F needed_;                  // the part of Σ change² that the scales leave
  F flip_dot_;                // the part that flips would apply without a gain
  bool is_unamplified_;
};

}  // namespace lorabake::LORABAKE_ISA
