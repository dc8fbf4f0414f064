// Random numbers that depend on a seed and a position, and so not on threads, bands or the order of work.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

// A bijection in which every input bit reaches every output bit.
template <class Word>
LORABAKE_INLINE constexpr Word scramble(Word word) {
  word = (word ^ word >> 16U) * 0x7FEB352DU;
  word = (word ^ word >> 15U) * 0x846CA68BU;
  return word ^ word >> 16U;
}

LORABAKE_INLINE constexpr uint32_t multiplier(uint32_t draw) { return scramble(draw + 1) | 1U; }

// A block's weights take the first draws, and its scales the ones from here on.
inline constexpr int kScaleDraws = 256;

// One scrambled word for each position, times a fixed odd number for each draw. The product of a uniform word and an
// odd number is uniform, which is what unbiased rounding needs, and it costs one multiplication.
class Draws {
 public:
  LORABAKE_INLINE Draws(uint64_t seed, U position)
      : word_(scramble((position + static_cast<uint32_t>(seed)) ^ static_cast<uint32_t>(seed >> 32U))) {}

  LORABAKE_INLINE F first() const { return uniform(word_); }
  LORABAKE_INLINE F operator[](int draw) const {
#ifdef LORABAKE_ONE_LANE  // a GPU cannot read the host's table
    return uniform(word_ * multiplier(draw));
#else
    return uniform(word_ * kMultipliers.values[draw]);
#endif
  }

 private:
  // One of 2^22 values, centred in (0, 1): eight bits would leave a bias of a fifth of a trained change.
  LORABAKE_INLINE static F uniform(U word) { return to_float(as_signed(word >> 10U)) * 0x1p-22F + 0x1p-23F; }

  static constexpr struct Multipliers {
    uint32_t values[kScaleDraws + 16];
  } kMultipliers = [] {
    Multipliers table{};
    uint32_t count = 0;
    for (uint32_t& value : table.values) value = multiplier(count++);
    return table;
  }();

  U word_;
};

}  // namespace lorabake::LORABAKE_ISA
