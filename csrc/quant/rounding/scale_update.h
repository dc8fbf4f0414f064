// Applies part of a small change by updating a sub-block's scale.
//
// Flipping a quant costs a whole step of noise, however small the change. The step can grow by far less, but that moves
// the whole sub-block, along v = quant − pivot. With x the change and w the columns' weights, a relative growth g
// applies the share g·<v, wx> / <x, wx> of the change, and adds the noise g²·<v, wv>. The rest is left to the flips,
// whose noise is proportional to their share. Everything here is in units of the sub-block's step.
//
// The scale thus amplifies the change's projection on v. That averages out only if the rows' v are unrelated to each
// other and to the change. So the encoder first takes out what a change has of the weights themselves, and where it
// cannot, or where rows are alike, it asks for no more than the projection: `is_unamplified`.
#pragma once

#include "quant/rounding/importance.h"
#include "quant/rounding/scales.h"

namespace lorabake::LORABAKE_ISA {

// The mean distance between neighbouring quants. The non-uniform sets have four bits.
template <class Quants>
inline constexpr float kQuantSpacing = Quants::kIsUniform ? 1 : (Quants::kMax - Quants::kMin) / 15;

struct SubBlockSums {
  F squares;             // <x, x>
  F weighted_squares;    // <x, wx>
  F abs_sum;             // Σ |x|
  F weighted_abs_sum;    // Σ w·|x|
  F clamped_dot;         // <x, x>, with one x clamped to the range of the quants
  F flip_dot;            // the same, times the flip probabilities
  F important_flip_dot;  // the same, times the columns' importance shares
  F quant_dot;           // <v, x>
  F weighted_quant_dot;  // <v, wx>
  F weighted_norm;       // <v, wv>
};

// The relative growth of the step that gives the least noise in all.
template <class Quants>
LORABAKE_INLINE F best_growth(const SubBlockSums& sums, bool is_unamplified) {
  const F flip_noise =
      kQuantSpacing<Quants> * sums.weighted_abs_sum * sums.squares / max(sums.clamped_dot, 1e-3F * sums.squares);
  const F best = is_unamplified
                     ? sums.weighted_quant_dot / sums.weighted_norm
                     : 0.5F * flip_noise * sums.weighted_quant_dot / (sums.weighted_norm * sums.weighted_squares);
  return abs(best) > 0.0F ? best : F{};  // NaN where nothing changes
}

// Limits a growth to a quarter, and so that it applies no more than the whole change.
LORABAKE_INLINE F clamp_growth(F growth, const SubBlockSums& sums) {
  const F share = max(growth * sums.quant_dot / sums.squares, growth * sums.weighted_quant_dot / sums.weighted_squares);
  return clamp(growth / max(share, splat(1)), -0.25F, 0.25F);
}

// The quant that stays put when the step grows. Moving a sub-block's mean instead would be cheap in weight space, but
// a layer's inputs have a mean too, and the model suffers.
template <class QuantFormat>
LORABAKE_INLINE F pivot_of(const Scales<QuantFormat>& block) {
  if constexpr (!Scales<QuantFormat>::kHasMinimum) return F{};
  return divide_or_zero(Scales<QuantFormat>::kHasSubScales ? block.minimum : -block.minimum, block.scale);
}

// Multiplies the block's values by 1 + growth, on average.
template <class QuantFormat>
LORABAKE_INLINE void grow_block(Scales<QuantFormat>& block, F growth, const Rng& rng) {
  block.minimum += block.minimum * growth;
  block.scale += block.scale * growth;
  round_scales_stochastically(block, rng);
}

// Grows the block's f16 scale, which is as good as continuous. Returns the relative growth.
template <class QuantFormat>
LORABAKE_INLINE F grow_scale(Scales<QuantFormat>& block, const SubBlockSums& sums, F best, const Rng& rng) {
  const F growth = clamp_growth(best, sums);
  grow_block(block, growth, rng);
  return growth;
}

// Moves a sub-scale and its sub-minimum by one, at random. Returns the expected relative growth.
//
// Like a quant's, its noise is then proportional to its share; it is the cheaper of the two if the best growth is over
// half a unit.
template <class QuantFormat>
LORABAKE_INLINE F grow_sub_scale(Scales<QuantFormat>& block, int sub_block, const SubBlockSums& sums, F best,
                                 F random) {
  using ScaleQuants = typename QuantFormat::ScaleQuants;
  F& sub_scale = block.sub_scale[sub_block];
  F& sub_minimum = block.sub_minimum[sub_block];
  const F move = with_sign_of(best * sub_scale, splat(1));
  const auto has_room = [move](F quant) { return move > 0.0F ? quant < ScaleQuants::kMax : quant > ScaleQuants::kMin; };

  I is_worthwhile = (abs(best * sub_scale) > 0.5F) & (abs(sub_scale) >= 4.0F) & has_room(sub_scale);
  if constexpr (Scales<QuantFormat>::kHasMinimum) is_worthwhile &= has_room(sub_minimum);
  const F growth = is_worthwhile ? clamp_growth(move / sub_scale, sums) : F{};
  const F applied = abs(growth * sub_scale) > random ? move : F{};
  sub_scale += applied;
  if constexpr (Scales<QuantFormat>::kHasMinimum) sub_minimum += applied;
  return growth;
}

// Updates whichever scale the format has for the sub-block, by about `best`. Returns the expected relative growth of
// its step: none for MXFP4 and NVFP4, whose scales are too coarse to be of use.
template <class QuantFormat>
LORABAKE_INLINE F grow_step(Scales<QuantFormat>& block, int sub_block, const SubBlockSums& sums, F best,
                            const Rng& rng) {
  if constexpr (Scales<QuantFormat>::kHasSubScales)
    return grow_sub_scale(block, sub_block, sums, best, rng[kScaleRngOffset + sub_block]);
  if constexpr (!Scales<QuantFormat>::kHasSubScales && QuantFormat::kScaleFormat == ScaleFormat::kF16)
    return grow_scale(block, sums, best, rng);
  return F{};
}

}  // namespace lorabake::LORABAKE_ISA
