// A counter-based random number generator: its numbers depend on a seed and a position, and so not on threads, bands or
// the order of work.
#pragma once

#include "quant/simd/pairs.h"

namespace lorabake::LORABAKE_ISA {

// An integer hash: a bijection in which every input bit reaches every output bit.
template <class Word>
LORABAKE_INLINE constexpr Word mix_bits(Word word) {
  word = (word ^ word >> 16U) * 0x7FEB352DU;
  word = (word ^ word >> 15U) * 0x846CA68BU;
  return word ^ word >> 16U;
}

inline constexpr uint32_t kOdd = 0x10001;  // the lowest bit of each half

LORABAKE_INLINE constexpr uint32_t multiplier(uint32_t index) { return mix_bits(index + 1) | kOdd; }

// A block's weights take the indices from 0, and its scales those from here.
inline constexpr int kScaleRngOffset = 256;

// The uniform numbers in (0, 1) of one block, by index, or of one weight.
//
// Each is the position's hash times a fixed odd number. The product of a uniform word and an odd number is uniform,
// which is what unbiased rounding needs, and it costs one multiplication.
class Rng {
 public:
  Rng() = default;
  LORABAKE_INLINE Rng(uint64_t seed, U position)
      : word_(mix_bits((position + static_cast<uint32_t>(seed)) ^ static_cast<uint32_t>(seed >> 32U))) {}

  // The one number of a weight that is not in a block.
  LORABAKE_INLINE F first() const { return uniform(word_); }
  LORABAKE_INLINE F operator[](int index) const { return uniform(word_ * multiplier_at(index)); }
  // Two of the odd numbers under 2^16 instead.
  LORABAKE_INLINE Pair pair_at(int index) const { return as_pair(word_ | kOdd) * as_pair(U{} + multiplier_at(index)); }

 private:
  LORABAKE_INLINE static uint32_t multiplier_at(int index) {
#ifdef LORABAKE_ONE_LANE  // a GPU cannot read the host's table
    return multiplier(index);
#else
    return kMultipliers.values[index];
#endif
  }

  // One of 2^22 values, centred in (0, 1): eight bits would leave a bias of a fifth of a trained change.
  LORABAKE_INLINE static F uniform(U word) { return to_float(as_signed(word >> 10U)) * 0x1p-22F + 0x1p-23F; }

  static constexpr struct Multipliers {
    uint32_t values[kScaleRngOffset + 16];
  } kMultipliers = [] {
    Multipliers table{};
    uint32_t count = 0;
    for (uint32_t& value : table.values) value = multiplier(count++);
    return table;
  }();

  U word_;
};

}  // namespace lorabake::LORABAKE_ISA
