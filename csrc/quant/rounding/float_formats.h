// The floating-point formats, of weights and of blocks' scales: sign, exponent, mantissa, as in IEEE 754.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

constexpr float power_of_two(int exponent) {
  return __builtin_bit_cast(float, static_cast<uint32_t>(exponent + 127) << 23U);
}

// A format with less range and less precision than f32. Codes above `MaxCode` are infinity or NaN.
template <class Storage, uint32_t MantissaBits, uint32_t MaxCode>
struct SmallFloat {
  using Word = Storage;
  static constexpr uint32_t kSignBit = 8 * sizeof(Word) - 1;
  static constexpr int kBias = (1U << (kSignBit - MantissaBits - 1)) - 1;
  static constexpr uint32_t kShift = 23 - MantissaBits;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23U;
  static constexpr float kMinNormal = power_of_two(1 - kBias);
  static constexpr float kMinStep = power_of_two(1 - kBias - int{MantissaBits});
  static constexpr float kMax = __builtin_bit_cast(float, (MaxCode << kShift) + kRebias);
  // Just under half a step above the largest value.
  static constexpr float kMaxRounded =
      __builtin_bit_cast(float, (MaxCode << kShift) + kRebias + (1U << (kShift - 1)) - 1);

  // Decodes. Infinity comes back as NaN.
  LORABAKE_INLINE static F value_of(U bits) {
    const U code = bits & ((1U << kSignBit) - 1);
    const F subnormal = to_float(as_signed(code)) * kMinStep;
    const U finite = code < (1U << MantissaBits) ? bits_of(subnormal) : (code << kShift) + kRebias;
    return from_bits((code > MaxCode ? U{} + 0x7FC00000U : finite) | bits >> kSignBit << 31U);
  }

  // The distance between neighbouring values around `value`.
  LORABAKE_INLINE static F step_at(F value) {
    return max(from_bits(bits_of(value) & 0x7F800000U), splat(kMinNormal)) * power_of_two(-int{MantissaBits});
  }

  // Of such a step, exactly.
  LORABAKE_INLINE static F inverse_of(F step) { return from_bits(0x7F000000U - bits_of(step)); }

  // Encodes, rounding to nearest with ties to even.
  LORABAKE_INLINE static U nearest_bits(F value) {
    const F step = step_at(value);
    const F rounded = min(nearest(abs(value) * inverse_of(step)) * step, splat(kMax));
    const U subnormal = as_unsigned(to_int(min(rounded, splat(kMinNormal)) * (1 / kMinStep)));
    const U code = rounded < kMinNormal ? subnormal : (bits_of(rounded) - kRebias) >> kShift;
    return code | bits_of(value) >> 31U << kSignBit;
  }

  // Rounds `weight + change` to one of the two values around it, without bias for `random` uniform in (0, 1).
  LORABAKE_INLINE static F add_stochastically(F weight, F change, F random) {
    const F step = step_at(weight + change);
    const F inverse = inverse_of(step);
    const F whole = floor(weight * inverse);
    // The change is kept apart from the weight, whose size would round its last bits away.
    return (whole + floor((weight * inverse - whole) + change * inverse + random)) * step;
  }
};

using E4M3 = SmallFloat<uint8_t, 3, 0x7E>;  // the variant without infinity, up to 448
using E5M2 = SmallFloat<uint8_t, 2, 0x7B>;

struct F16 : SmallFloat<uint16_t, 10, 0x7BFF> {
#if defined(__AVX512F__) && !defined(LORABAKE_ONE_LANE)
  LORABAKE_INLINE static F value_of(U bits) {
    return _mm512_maskz_cvtph_ps(kEveryLane,
                                 _mm512_maskz_cvtepi32_epi16(kEveryLane, __builtin_bit_cast(__m512i, bits)));
  }
  LORABAKE_INLINE static U nearest_bits(F value) {
    const __m256i halves = _mm512_maskz_cvtps_ph(kEveryLane, value, _MM_FROUND_NINT);
    return __builtin_bit_cast(U, _mm512_maskz_cvtepu16_epi32(kEveryLane, halves));
  }
#elif defined(__F16C__) && !defined(LORABAKE_ONE_LANE)
  LORABAKE_INLINE static F value_of(U bits) {
    const auto words = __builtin_bit_cast(__m256i, bits);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
  LORABAKE_INLINE static U nearest_bits(F value) {
    return __builtin_bit_cast(U, _mm256_cvtepu16_epi32(_mm256_cvtps_ph(value, _MM_FROUND_NINT)));
  }
#elif defined(__aarch64__) && !defined(LORABAKE_ONE_LANE)
  LORABAKE_INLINE static F value_of(U bits) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(bits))); }
  LORABAKE_INLINE static U nearest_bits(F value) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(value))); }
#endif
};

// The upper half of an f32.
struct BF16 {
  using Word = uint16_t;
  static constexpr float kMaxRounded = __builtin_bit_cast(float, 0x7F7F7FFFU);

  LORABAKE_INLINE static F value_of(U bits) { return from_bits(bits << 16U); }
  // A tie carries only into an odd upper half, and so ends even.
  LORABAKE_INLINE static U nearest_bits(F value) {
    return (bits_of(value) + 0x7FFFU + (bits_of(value) >> 16U & 1U)) >> 16U;
  }
  // Sixteen random bits carry into the upper half as often as the lower half is large.
  LORABAKE_INLINE static F add_stochastically(F weight, F change, F random) {
    return from_bits((bits_of(weight + change) + as_unsigned(to_int(random * 65536.0F))) & 0xFFFF0000U);
  }
};

struct F32 {
  using Word = uint32_t;
  static constexpr float kMaxRounded = kMaxFloat;

  LORABAKE_INLINE static F value_of(U bits) { return from_bits(bits); }
  LORABAKE_INLINE static U nearest_bits(F value) { return bits_of(value); }
  LORABAKE_INLINE static F add_stochastically(F weight, F change, F /*random*/) { return weight + change; }
};

}  // namespace lorabake::LORABAKE_ISA
