// The sets of quants: the numbers that a weight's code stands for, before any scale.
//
// Each has its range [kMin, kMax], `quant_of` and `code_of` to convert, and `neighbours`, the two quants around a
// position.
#pragma once

#include "quant/simd/lanes.h"

#ifndef LORABAKE_ONE_LANE
#include "quant/simd/table.h"
#endif

namespace lorabake::LORABAKE_ISA {

// Two neighbouring quants.
struct Neighbours {
  F below;
  F above;
};

// Every integer from Lowest to Highest, stored as code = quant - Lowest.
template <int Min, int Max>
struct UniformQuants {
  static constexpr bool kIsUniform = true;
  static constexpr float kMin = Min;
  static constexpr float kMax = Max;
  // With the sign bit turned over, codes count up, and zero has this one.
  static constexpr uint32_t kSignBit = 0;
  static constexpr float kZeroCode = -Min;

  LORABAKE_INLINE static F quant_of(U code) { return to_float(as_signed(code) + Min); }
  LORABAKE_INLINE static U code_of(F quant) { return as_unsigned(to_int(quant) - Min); }
  // Quants are clamped, so past the ends this gives the last two.
  LORABAKE_INLINE static Neighbours neighbours(F position) {
    const F below = clamp(floor(position), kMin, kMax - 1);
    return {below, below + 1.0F};
  }
};

// Every integer from Min to Max, stored as a byte in two's complement.
template <int Min, int Max>
struct Int8Quants : UniformQuants<Min, Max> {
  static constexpr uint32_t kSignBit = 0x80;
  static constexpr float kZeroCode = 128;

  LORABAKE_INLINE static F quant_of(U code) { return to_float(as_signed(code << 24U) >> 24); }
  LORABAKE_INLINE static U code_of(F quant) { return as_unsigned(to_int(quant)) & 0xFFU; }
};

// IQ4_NL and IQ4_XS: sixteen quants, closer together near zero.
struct NonLinearQuants {
  static constexpr bool kIsUniform = false;
  static constexpr uint32_t kSignBit = 0;
  static constexpr float kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  static constexpr float kMin = kValues[0];
  static constexpr float kMax = kValues[15];

  // Midway from the quant before.
  static constexpr float kBorders[16] = {-127, -115.5, -93.5, -74,  -57,  -42, -28.5, -16,
                                         -4.5, 7,      19,    31.5, 45.5, 61,  79,    101};

#ifndef LORABAKE_ONE_LANE  // a GPU cannot read the host's tables, and has no kernel for these types
  LORABAKE_INLINE static F quant_of(U code) { return look_up(kValues, code); }
  LORABAKE_INLINE static U code_of(F quant) {
    return last_passed(kValues, [quant](F value) { return quant >= value; });
  }

  LORABAKE_INLINE static Neighbours neighbours(F position) {
    const U below = code_of(min(max(position, splat(kMin)), splat(kValues[14])));
    return {quant_of(below), quant_of(below + 1U)};
  }

  LORABAKE_INLINE static F nearest(F position) {
    return quant_of(last_passed(kBorders, [position](F border) { return position > border; }));
  }
#endif
};

// MXFP4 and NVFP4: a sign bit, then twice a float of two exponent bits and one mantissa bit: 0 1 2 3 4 6 8 12.
struct E2M1Quants {
  static constexpr bool kIsUniform = false;
  static constexpr uint32_t kSignBit = 0;
  static constexpr float kMin = -12;
  static constexpr float kMax = 12;

  LORABAKE_INLINE static F quant_of(U code) {
    const F index = to_float(as_signed(code & 7U));
    const F magnitude = max(index, max(2.0F * index - 4.0F, 4.0F * index - 16.0F));
    return from_bits(bits_of(magnitude) | code >> 3U << 31U);
  }

  LORABAKE_INLINE static U code_of(F quant) {
    const F magnitude = abs(quant);
    const U index = as_unsigned(to_int(min(magnitude, min(0.5F * magnitude + 2.0F, 0.25F * magnitude + 4.0F))));
    return quant < 0.0F ? index | 8U : index;
  }

  LORABAKE_INLINE static Neighbours neighbours(F position) {
    const F magnitude = abs(position);
    const F inverse_spacing = magnitude < 4.0F ? splat(1) : (magnitude < 8.0F ? splat(0.5F) : splat(0.25F));
    const F spacing = magnitude < 4.0F ? splat(1) : (magnitude < 8.0F ? splat(2) : splat(4));
    const F below = clamp(floor(position * inverse_spacing) * spacing, kMin, 8);
    return {below, below + spacing};
  }
};

// Rounds `position` stochastically to a neighbouring quant, without bias for `random` uniform in (0, 1). With `random`
// = 0.5 it rounds to nearest.
template <class Quants>
LORABAKE_INLINE F round_to_quant(F position, F random) {
  const Neighbours pair = Quants::neighbours(position);
  if constexpr (Quants::kIsUniform) return position - pair.below > random ? pair.above : pair.below;
  return position - pair.below > random * (pair.above - pair.below) ? pair.above : pair.below;
}

template <class Quants>
LORABAKE_INLINE F nearest_quant(F position) {
  if constexpr (Quants::kIsUniform) return clamp(nearest(position), Quants::kMin, Quants::kMax);
  if constexpr (requires { Quants::nearest(position); }) return Quants::nearest(position);
  return round_to_quant<Quants>(position, splat(0.5F));
}

}  // namespace lorabake::LORABAKE_ISA
