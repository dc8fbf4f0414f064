// The values that a weight's code stands for, before any scale.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

// Two neighbouring levels.
struct Bracket {
  F below;
  F above;
};

// Every integer from Lowest to Highest, stored as code = level - Lowest.
template <int Lowest, int Highest>
struct EvenLevels {
  static constexpr bool kIsEven = true;
  static constexpr float kLowest = Lowest;
  static constexpr float kHighest = Highest;

  LORABAKE_INLINE static F level_of(U code) { return to_float(as_signed(code) + Lowest); }
  LORABAKE_INLINE static U code_of(F level) { return as_unsigned(to_int(level) - Lowest); }
  // Levels are clamped, so past the ends this gives the last two.
  LORABAKE_INLINE static Bracket around(F position) {
    const F below = clamp(floor(position), kLowest, kHighest - 1);
    return {below, below + 1.0F};
  }
};

// The same, stored as a byte in two's complement.
template <int Lowest, int Highest>
struct ByteLevels : EvenLevels<Lowest, Highest> {
  LORABAKE_INLINE static F level_of(U code) { return to_float(as_signed(code << 24U) >> 24); }
  LORABAKE_INLINE static U code_of(F level) { return as_unsigned(to_int(level)) & 0xFFU; }
};

// IQ4_NL and IQ4_XS: sixteen levels, closer together near zero.
struct NonLinearLevels {
  static constexpr bool kIsEven = false;
  static constexpr float kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  static constexpr float kLowest = kTable[0];
  static constexpr float kHighest = kTable[15];

  LORABAKE_INLINE static F level_of(U code) {
    F level = splat(kLowest);
    LORABAKE_UNROLL(16)
    for (uint32_t i = 1; i < 16; ++i) level = code == i ? splat(kTable[i]) : level;
    return level;
  }

  LORABAKE_INLINE static U code_of(F level) {
    I code = {};
    LORABAKE_UNROLL(16)
    for (int i = 1; i < 16; ++i) code -= level >= kTable[i];
    return as_unsigned(code);
  }

  LORABAKE_INLINE static Bracket around(F position) {
    Bracket bracket = {splat(kTable[0]), splat(kTable[1])};
    LORABAKE_UNROLL(16)
    for (int i = 1; i < 15; ++i) {
      const I is_past = position >= kTable[i];
      bracket = {is_past ? splat(kTable[i]) : bracket.below, is_past ? splat(kTable[i + 1]) : bracket.above};
    }
    return bracket;
  }
};

// MXFP4 and NVFP4: a sign bit, then twice a float of two exponent bits and one mantissa bit: 0 1 2 3 4 6 8 12.
struct E2M1Levels {
  static constexpr bool kIsEven = false;
  static constexpr float kLowest = -12;
  static constexpr float kHighest = 12;

  LORABAKE_INLINE static F level_of(U code) {
    const F index = to_float(as_signed(code & 7U));
    const F magnitude = max(index, max(2.0F * index - 4.0F, 4.0F * index - 16.0F));
    return from_bits(bits_of(magnitude) | code >> 3U << 31U);
  }

  LORABAKE_INLINE static U code_of(F level) {
    const F magnitude = abs(level);
    const U index = as_unsigned(to_int(min(magnitude, min(0.5F * magnitude + 2.0F, 0.25F * magnitude + 4.0F))));
    return level < 0.0F ? index | 8U : index;
  }

  LORABAKE_INLINE static Bracket around(F position) {
    const F magnitude = abs(position);
    const F inverse_gap = magnitude < 4.0F ? splat(1) : (magnitude < 8.0F ? splat(0.5F) : splat(0.25F));
    const F gap = magnitude < 4.0F ? splat(1) : (magnitude < 8.0F ? splat(2) : splat(4));
    const F below = clamp(floor(position * inverse_gap) * gap, kLowest, 8);
    return {below, below + gap};
  }
};

// The level above `position` with a chance that makes the mean `position`, for `draw` uniform in (0, 1). A draw of one
// half gives the nearest level.
template <class Levels>
LORABAKE_INLINE F round_to_level(F position, F draw) {
  const Bracket bracket = Levels::around(position);
  if constexpr (Levels::kIsEven) return position - bracket.below > draw ? bracket.above : bracket.below;
  return position - bracket.below > draw * (bracket.above - bracket.below) ? bracket.above : bracket.below;
}

template <class Levels>
LORABAKE_INLINE F nearest_level(F position) {
  if constexpr (Levels::kIsEven) return clamp(nearest(position), Levels::kLowest, Levels::kHighest);
  return round_to_level<Levels>(position, splat(0.5F));
}

}  // namespace lorabake::LORABAKE_ISA
