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

  // Where all columns matter alike.
  LORABAKE_INLINE static SubBlockSums alike(F squares, F abs_sum, F clamped_dot, F quant_dot, F norm) {
    return {squares, squares, abs_sum, abs_sum, clamped_dot, clamped_dot, F{}, quant_dot, quant_dot, norm};
  }
};

// The share of the change that a relative growth of 1 would apply.
LORABAKE_INLINE F share_of_growth(const SubBlockSums& sums) { return sums.quant_dot / sums.squares; }
LORABAKE_INLINE F weighted_share_of_growth(const SubBlockSums& sums) {
  return sums.weighted_quant_dot / sums.weighted_squares;
}

// A ratio whose divisor is not negative.
struct Ratio {
  F dividend;
  F divisor;
};

// The relative growth of the step that gives the least noise in all. That of flips alone is
// spacing · Σ w·|x| · <x, x> / clamped_dot.
template <class Quants>
LORABAKE_INLINE Ratio best_growth(const SubBlockSums& sums, bool is_unamplified) {
  if (is_unamplified) return {sums.weighted_quant_dot, sums.weighted_norm};
  return {0.5F * kQuantSpacing<Quants> * sums.weighted_abs_sum * sums.squares * weighted_share_of_growth(sums),
          max(sums.clamped_dot, 1e-3F * sums.squares) * sums.weighted_norm};
}

// By how much a growth is to be divided, so that it applies no more than the whole change.
LORABAKE_INLINE F excess_of(F growth, const SubBlockSums& sums) {
  return max(max(growth * share_of_growth(sums), growth * weighted_share_of_growth(sums)), splat(1));
}

// Of a sub-block's step.
struct Growth {
  F expected;    // relative
  F old_to_new;  // the ratio of the steps
};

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

// Grows the block's f16 scale, which is as good as continuous, by up to a quarter.
template <class QuantFormat>
LORABAKE_INLINE Growth grow_scale(Scales<QuantFormat>& block, const SubBlockSums& sums, Ratio best, const Rng& rng) {
  const F wanted = best.dividend / best.divisor;  // NaN where nothing changes
  const F growth = abs(wanted) > 0.0F ? clamp(wanted / excess_of(wanted, sums), -0.25F, 0.25F) : F{};
  const F old = block.scale;
  grow_block(block, growth, rng);
  return {growth, divide_or_zero(old, block.scale)};
}

// Moves a sub-scale and its sub-minimum by one, at random.
//
// Like a quant's, its noise is then proportional to its share; it is the cheaper of the two if the best growth is over
// half a unit. No division here waits for more than one other.
template <class QuantFormat>
LORABAKE_INLINE Growth grow_sub_scale(Scales<QuantFormat>& block, int sub_block, const SubBlockSums& sums, Ratio best,
                                      F random) {
  using ScaleQuants = typename QuantFormat::ScaleQuants;
  F& sub_scale = block.sub_scale[sub_block];
  F& sub_minimum = block.sub_minimum[sub_block];
  const F move = with_sign_of(sums.weighted_quant_dot * sub_scale, splat(1));
  const F moved = sub_scale + move;
  const F moved_minimum = Scales<QuantFormat>::kHasMinimum ? sub_minimum + move : moved;
  const I is_worthwhile = (abs(best.dividend * sub_scale) > 0.5F * best.divisor) & (abs(sub_scale) >= 4.0F) &
                          (min(moved, moved_minimum) >= ScaleQuants::kMin) &
                          (max(moved, moved_minimum) <= ScaleQuants::kMax);
  const F whole = move / sub_scale;
  const F excess = excess_of(whole, sums);
  const I is_moved = is_worthwhile & (random * excess < 1.0F);
  const Growth growth = {is_worthwhile ? whole / excess : F{}, is_moved ? sub_scale / moved : splat(1)};
  sub_scale = is_moved ? moved : sub_scale;
  if constexpr (Scales<QuantFormat>::kHasMinimum) sub_minimum = is_moved ? moved_minimum : sub_minimum;
  return growth;
}

// Updates whichever scale the format has for the sub-block, by about `best`. Those of MXFP4 and NVFP4 are too coarse to
// be of use.
template <class QuantFormat>
LORABAKE_INLINE Growth grow_step(Scales<QuantFormat>& block, int sub_block, const SubBlockSums& sums, Ratio best,
                                 const Rng& rng) {
  if constexpr (Scales<QuantFormat>::kHasSubScales)
    return grow_sub_scale(block, sub_block, sums, best, rng[kScaleRngOffset + sub_block]);
  if constexpr (!Scales<QuantFormat>::kHasSubScales && QuantFormat::kScaleFormat == ScaleFormat::kF16)
    return grow_scale(block, sums, best, rng);
  return {F{}, splat(1)};
}

}  // namespace lorabake::LORABAKE_ISA
