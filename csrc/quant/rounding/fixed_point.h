// Rounds a small change as delta_split.h shares it out, in 16-bit integers: for uniform quants whose columns all matter
// alike. That is two weights to an instruction.
//
// A unit is about 2^-16 of the range of the quants, so a sum that saturates is a target that is clamped. The change is
// rounded to units without bias, which adds no noise to the flips that it then causes.
#pragma once

#include "quant/rounding/delta_split.h"
#include "quant/rounding/sharpen.h"
#include "quant/simd/pairs.h"

namespace lorabake::LORABAKE_ISA {

// A change is asked for this many columns at a time, so that it is never held whole.
inline constexpr int kChangeColumns = 32;

// Fill in `block` and `rng`, and call `round`.
template <class QuantFormat>
class FixedPointRounder {
 public:
  static constexpr int kMostBlocks = kLanes == 1 || QuantFormat::kWeights > 64 ? 1 : 4;

  // Rounds some blocks that lie side by side. They take each step in turn, so that one's arithmetic fills the waits of
  // another's. change(first) points to the change of the columns from `first` on.
  template <class Change>
  LORABAKE_INLINE static void round(FixedPointRounder* blocks, int count, Change change, bool is_unamplified) {
    for (int i = 0; i < count; ++i) blocks[i].start(is_unamplified);
    for (int i = 0; i < count; ++i)
      blocks[i].measure([&](int first) { return change(i * QuantFormat::kWeights + first); });
    for (int i = 0; i < count; ++i) blocks[i].update_scales();
    I is_sharpened = {};
    for (int i = 0; i < count; ++i) is_sharpened |= blocks[i].set_multipliers();
    if (any(is_sharpened)) sharpen(blocks, count);
    for (int i = 0; i < count; ++i) blocks[i].move_quants();
  }

  // The lanes that it leaves to `round_by_delta_size`, and that are spoilt. Among them are all whose change or scales
  // are not finite.
  LORABAKE_INLINE I is_left() const { return is_left_; }
  // Some of those, whose change is known to be large.
  LORABAKE_INLINE I is_large() const { return split_.is_large(); }
  // False where the change came to nothing.
  LORABAKE_INLINE I is_changed() const { return magnitude_bits_ != 0U ? ~I{} : I{}; }

  CodedBlock<QuantFormat> block;
  Rng rng;

 private:
  using Quants = typename QuantFormat::Quants;
  using Split = DeltaSplit<QuantFormat, UniformImportance>;
  static constexpr int kLowest = Quants::kMin;
  static constexpr int kHighest = Quants::kMax;
  static constexpr int kZeroCode = Quants::kZeroCode;
  static constexpr int kQuads = QuantFormat::kWeights / 4;
  static constexpr int kSubBlockQuads = QuantFormat::kSubBlockWeights / 4;
  // Units in a step: a multiple of four, with which the range is just over 2^16.
  static constexpr int kStep = 4 * ((1 << 14) / (kHighest - kLowest) + 1);
  // While sharpening, units are coarser, since the rates can be over 5.
  static constexpr int kCoarseStep = kStep > 4096 ? 512 : kStep > 2048 ? 256 : kStep > 1024 ? 128 : 32;

  struct Sums {
    F squares;
    F abs_sum;
    F clamped_dot;
    F quant_dot;
    F norm;
  };

  struct Sharpening {
    Pair moves[kQuads][2];                     // in the coarse units, with their rates
    F squared_steps[QuantFormat::kSubBlocks];  // the old step, times the new one
    GainSearch search;
  };

  // A quad's first pair has its weights 0 and 2, and its second 1 and 3.
  LORABAKE_INLINE static Pair codes_in(U quad, int k) {
    return k == 0 ? as_pair(quad & 0x00FF00FFU) : as_pair(quad) >> 8U;
  }

  LORABAKE_INLINE static Pair clamp_codes(Pair codes) {
    return min(max(codes, splat_both(kLowest + kZeroCode)), splat_both(kHighest + kZeroCode));
  }

  LORABAKE_INLINE void start(bool is_unamplified) {
    split_.start(is_unamplified);
    is_left_ = ~block.is_finite();
    magnitude_bits_ = U{};
    init_zero_sub_scales(block);
    pivot_ = pivot_of(block);
    dither_ = rng[2 * kQuads] - 0.5F;
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      old_steps_[sub_block] = block.step(sub_block);
      to_units_[sub_block] = inverse_of_step(old_steps_[sub_block]) * static_cast<float>(kStep);
    }
  }

  template <class Change>
  LORABAKE_INLINE void measure(Change change) {
    for (int first = 0, sub_block = 0; first < QuantFormat::kWeights; first += kChangeColumns) {
      const F* delta = change(first);
      for (int n = 0; n < kChangeColumns; n += QuantFormat::kSubBlockWeights, ++sub_block)
        measure(sub_block, delta + n, to_units_[sub_block], pivot_, dither_);
    }
  }

  LORABAKE_INLINE void measure(int sub_block, const F* delta, F to_units, F pivot, F dither) {
    PairDot squares;
    PairDot clamped_dot;
    PairDot quant_dot;
    PairDot quant_squares;
    Pair magnitudes = {};
    Pair change_sum = {};
    Pair quant_sum = {};
    for (int j = sub_block * kSubBlockQuads; j < (sub_block + 1) * kSubBlockQuads; ++j, delta += 4) {
      LORABAKE_UNROLL(2)
      for (int k = 0; k < 2; ++k) {
        // A dither of one sign would give the lightest changes a mean, and the scales would then serve that instead.
        const Pair x = nearest_pair(delta[k] * to_units + dither, delta[k + 2] * to_units - dither);
        const Pair quant = codes_in(block.quads[j], k) - splat_both(kZeroCode);
        const Pair half = quant * splat_both(kStep / 2) - splat_both((kLowest + kHighest) * kStep / 4);
        const Pair position = add_saturated(half, half);
        const Pair clamped = add_saturated(position, x) - position;
        change_[j][k] = x;
        moves_[j][k] = clamped;
        magnitudes = add_magnitude(magnitudes, x);
        squares.add(x, x);
        clamped_dot.add(clamped, x);
        quant_dot.add(quant, x);
        quant_squares.add(quant, quant);
        change_sum = change_sum + x;
        quant_sum = quant_sum + quant;
      }
    }
    // While these are under 2^15, no other sum has overflowed.
    magnitude_bits_ |= bits_of(magnitudes);

    F dot = quant_dot.total();
    F norm = quant_squares.total();
    if constexpr (Scales<QuantFormat>::kHasMinimum) {
      dot -= pivot * sum_of(change_sum);
      norm += pivot * (pivot * static_cast<float>(QuantFormat::kSubBlockWeights) - 2.0F * sum_of(quant_sum));
    }
    constexpr float kUnit = 1.0F / kStep;
    sums_[sub_block] = {squares.total() * (kUnit * kUnit), unsigned_sum_of(magnitudes) * kUnit,
                        clamped_dot.total() * (kUnit * kUnit), dot * kUnit, norm};
  }

  LORABAKE_INLINE void update_scales() {
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const auto& [squares, abs_sum, clamped_dot, quant_dot, norm] = sums_[sub_block];
      split_.add(block, sub_block, SubBlockSums::alike(squares, abs_sum, clamped_dot, quant_dot, norm), rng);
    }
  }

  LORABAKE_OUTLINE I overflows_too_far() const {
    Pair most = {};
    for (int j = 0; j < kQuads; ++j) {
      for (int k = 0; k < 2; ++k) most = max(most, add_magnitude(Pair{}, change_[j][k] - moves_[j][k]));
    }
    const U bits = bits_of(most);
    const F steps = max(to_float(as_signed(bits & 0xFFFFU)), to_float(as_signed(bits >> 16U))) * (1.0F / kStep);
    return steps * steps > Split::kMaxSquaredOverflow;
  }

  // The product of a move and its sub-block's multiplier has the whole steps in its high half, and in its low half the
  // chance of one more. The multipliers are rounded without bias to even numbers, since the random ones are odd.
  // Returns the lanes to sharpen.
  LORABAKE_INLINE I set_multipliers() {
    is_left_ |= split_.finish();
    is_left_ |= split_.is_large() | (as_signed(magnitude_bits_ & 0x80008000U) != 0);
    if (any(split_.may_overflow() & ~is_left_)) is_left_ |= overflows_too_far();
    const F random = rng[2 * kQuads + 1];
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const U half = as_unsigned(to_int(max(split_.rate(sub_block), F{}) * (0x1p15F / kStep) + random));
      multipliers_[sub_block] = as_pair(half << 1U | half << 17U);
    }
    sharpness_ = is_left_ ? F{} : split_.sharpness();
    return sharpness_ > 0.0F;
  }

  // Even with its multiplier rounded up, a move of under half a step cannot pass the end.
  LORABAKE_INLINE void move_quants() {
    if (any(((sharpness_ > 0.0F) | ~(split_.furthest_squared() < 0.24F)) & ~is_left_)) {
      add_moves<true>(rng);
    } else if (any(~is_left_)) {
      add_moves<false>(rng);
    }
  }

  template <bool Clamps>
  LORABAKE_INLINE void add_moves(const Rng own_rng) {
    for (int sub_block = 0, j = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const Pair multiplier = multipliers_[sub_block];
      for (int n = 0; n < kSubBlockQuads; ++n, ++j) {
        Pair steps[2];
        LORABAKE_UNROLL(2)
        for (int k = 0; k < 2; ++k) {
          const Pair move = moves_[j][k];
          steps[k] = add_if_above(multiply_high(move, multiplier), move * multiplier, own_rng.pair_at(2 * j + k));
          if constexpr (Clamps) steps[k] = clamp_codes(codes_in(block.quads[j], k) + steps[k]);
        }
        block.quads[j] = bits_of((Clamps ? Pair{} : as_pair(block.quads[j])) + steps[0] + steps[1] * splat_both(256));
      }
    }
  }

  // As in sharpen.h.
  LORABAKE_OUTLINE static void sharpen(FixedPointRounder* blocks, int count) {
    Sharpening states[kMostBlocks];
    for (int i = 0; i < count; ++i) blocks[i].start_sharpening(states[i]);
    for (int halving = 0; halving < GainSearch::kHalvings; ++halving) {
      for (int i = 0; i < count; ++i) {
        Sharpening& state = states[i];
        const Pair gain = multiplier_of(state.search.gain);
        const auto move_of = [&](int j, int k) { return blocks[i].nearest_move(state, j, k, gain); };
        state.search.note(blocks[i].kept_by(state, move_of), halving);
      }
    }
    for (int i = 0; i < count; ++i) blocks[i].finish_sharpening(states[i]);
  }

  LORABAKE_INLINE static Pair multiplier_of(F gain) { return nearest_in_both(gain * (0x1p15F / kCoarseStep)); }

  LORABAKE_INLINE Pair nearest_move(const Sharpening& state, int j, int k, Pair gain) const {
    const Pair move = multiply_rounded(state.moves[j][k], gain);
    const Pair codes = codes_in(block.quads[j], k);
    return kEndsAreFar<Quants> ? move : clamp_codes(codes + move) - codes;
  }

  template <class Move>
  LORABAKE_INLINE F kept_by(const Sharpening& state, Move move_of) const {
    F kept = {};
    for (int sub_block = 0, j = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      PairDot dots[2];
      LORABAKE_UNROLL(4)
      for (int n = 0; n < kSubBlockQuads; ++n, ++j) {
        LORABAKE_UNROLL(2)
        for (int k = 0; k < 2; ++k) dots[k].add(move_of(j, k), change_[j][k]);
      }
      kept += (dots[0].total() + dots[1].total()) * state.squared_steps[sub_block];
    }
    return kept;
  }

  LORABAKE_INLINE void start_sharpening(Sharpening& state) const {
    for (int sub_block = 0, j = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const Pair rate = nearest_in_both(split_.rate(sub_block) * (0x1p15F * kCoarseStep / kStep));
      state.squared_steps[sub_block] = old_steps_[sub_block] * block.step(sub_block);
      for (int n = 0; n < kSubBlockQuads; ++n, ++j) {
        LORABAKE_UNROLL(2)
        for (int k = 0; k < 2; ++k) state.moves[j][k] = multiply_rounded(moves_[j][k], rate);
      }
    }
    state.search.start(kept_by(state, [&](int j, int k) { return state.moves[j][k]; }) * (1.0F / kCoarseStep));
  }

  LORABAKE_INLINE void finish_sharpening(const Sharpening& state) {
    const I is_sharpened = (sharpness_ > 0.0F) & state.search.has_found();
    const F whole = nearest(sharpness_ * static_cast<float>(kCoarseStep));
    const Pair own_share = nearest_in_both(0x1p15F - whole * (0x1p15F / kCoarseStep));
    const Pair high_share = nearest_in_both(whole * state.search.high_share());
    const Pair low_share = nearest_in_both(whole) - high_share;
    const Pair low = multiplier_of(state.search.low);
    const Pair high = multiplier_of(state.search.high);
    for (int j = 0; j < kQuads; ++j) {
      LORABAKE_UNROLL(2)
      for (int k = 0; k < 2; ++k) {
        const Pair mixed = multiply_rounded(state.moves[j][k], own_share) + nearest_move(state, j, k, low) * low_share +
                           nearest_move(state, j, k, high) * high_share;
        moves_[j][k] = as_pair(is_sharpened ? bits_of(mixed) : bits_of(moves_[j][k]));
      }
    }
    for (Pair& multiplier : multipliers_)
      multiplier = as_pair(is_sharpened ? bits_of(splat_both((1 << 16) / kCoarseStep)) : bits_of(multiplier));
  }

  Split split_;
  Sums sums_[QuantFormat::kSubBlocks];
  Pair change_[kQuads][2];
  Pair moves_[kQuads][2];  // the same, clamped to the range of the quants
  Pair multipliers_[QuantFormat::kSubBlocks];
  F old_steps_[QuantFormat::kSubBlocks];
  F to_units_[QuantFormat::kSubBlocks];
  F pivot_;
  F dither_;
  F sharpness_;
  U magnitude_bits_;  // of the sums of |change| over each half of each sub-block
  I is_left_;
};

}  // namespace lorabake::LORABAKE_ISA
