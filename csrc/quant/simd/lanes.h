// One vector register, as wide as the instruction set that this file is compiled for.
//
// The rules in rounding/ use nothing but operators and the functions here, and never look across lanes (except to
// ask `any`). So they read as scalar code for one block, and are just that in one_lane.h, where only a
// comparison of floats gives a mask.
#pragma once

#ifdef LORABAKE_ONE_LANE
#include "quant/simd/one_lane.h"
#else

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Every function of the rules begins with one of these three, which CUDA needs.
#define LORABAKE_INLINE [[gnu::always_inline]] inline
#define LORABAKE_RULE
#define LORABAKE_OUTLINE [[gnu::noinline]]  // long, and called from several places
#define LORABAKE_PRAGMA(words) _Pragma(#words)
#define LORABAKE_UNROLL(most) LORABAKE_PRAGMA(GCC unroll most)  // NOLINT(bugprone-macro-parentheses)

namespace lorabake::LORABAKE_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));  // also what comparisons give
using U = uint32_t __attribute__((vector_size(4 * kLanes)));

inline constexpr float kMaxFloat = 0x1.fffffep127F;

LORABAKE_INLINE F splat(float value) { return value - F{}; }
LORABAKE_INLINE U bits_of(F value) { return __builtin_bit_cast(U, value); }
LORABAKE_INLINE F from_bits(U bits) { return __builtin_bit_cast(F, bits); }
LORABAKE_INLINE I as_signed(U value) { return __builtin_bit_cast(I, value); }
LORABAKE_INLINE U as_unsigned(I value) { return __builtin_bit_cast(U, value); }
LORABAKE_INLINE F to_float(I value) { return __builtin_convertvector(value, F); }
LORABAKE_INLINE I to_int(F value) { return __builtin_convertvector(value, I); }

LORABAKE_INLINE F abs(F value) { return from_bits(bits_of(value) & 0x7FFFFFFFU); }
LORABAKE_INLINE F with_sign_of(F sign, F magnitude) {
  return from_bits(bits_of(magnitude) | (bits_of(sign) & 0x80000000U));
}
LORABAKE_INLINE I is_finite(F value) { return abs(value) <= kMaxFloat; }

// The zero-masking forms, with every lane on, spare GCC 12 a false warning about an uninitialised value.
#if defined(__AVX512F__)
inline constexpr __mmask16 kEveryLane = 0xFFFF;
LORABAKE_INLINE F min(F a, F b) { return _mm512_maskz_min_ps(kEveryLane, a, b); }
LORABAKE_INLINE F max(F a, F b) { return _mm512_maskz_max_ps(kEveryLane, a, b); }
LORABAKE_INLINE F sqrt(F value) { return _mm512_maskz_sqrt_ps(kEveryLane, value); }
LORABAKE_INLINE F floor(F value) { return _mm512_maskz_roundscale_ps(kEveryLane, value, _MM_FROUND_FLOOR); }
LORABAKE_INLINE F nearest(F value) { return _mm512_maskz_roundscale_ps(kEveryLane, value, _MM_FROUND_NINT); }
LORABAKE_INLINE bool any(I mask) { return _mm512_movepi32_mask(__builtin_bit_cast(__m512i, mask)) != 0; }
#elif defined(__AVX2__)
LORABAKE_INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
LORABAKE_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
LORABAKE_INLINE F sqrt(F value) { return _mm256_sqrt_ps(value); }
LORABAKE_INLINE F floor(F value) { return _mm256_floor_ps(value); }
LORABAKE_INLINE F nearest(F value) { return _mm256_round_ps(value, _MM_FROUND_NINT); }
LORABAKE_INLINE bool any(I mask) { return _mm256_movemask_ps(__builtin_bit_cast(F, mask)) != 0; }
#else
// Like x86's instructions, these give `b` if either is NaN.
LORABAKE_INLINE F min(F a, F b) { return a < b ? a : b; }
LORABAKE_INLINE F max(F a, F b) { return a > b ? a : b; }
LORABAKE_INLINE bool any(I mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }
#if defined(__aarch64__)
LORABAKE_INLINE F sqrt(F value) { return vsqrtq_f32(value); }
LORABAKE_INLINE F floor(F value) { return vrndmq_f32(value); }
LORABAKE_INLINE F nearest(F value) { return vrndnq_f32(value); }
#else
LORABAKE_INLINE F sqrt(F value) {
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
}
// From 2^23 on, a float has no bits left for a fraction.
LORABAKE_INLINE F nearest(F value) {
  return abs(value) < 0x1p23F ? with_sign_of(value, (abs(value) + 0x1p23F) - 0x1p23F) : value;
}
LORABAKE_INLINE F floor(F value) {
  const F rounded = nearest(value);
  return rounded > value ? rounded - 1.0F : rounded;
}
#endif
#endif

}  // namespace lorabake::LORABAKE_ISA

#endif

namespace lorabake::LORABAKE_ISA {

LORABAKE_INLINE F ceil(F value) { return -floor(-value); }
// NaN becomes `low`.
LORABAKE_INLINE F clamp(F value, float low, float high) { return min(max(value, splat(low)), splat(high)); }
// 0 where the divisor is 0.
LORABAKE_INLINE F divide_or_zero(F value, F divisor) { return divisor != 0.0F ? value / divisor : F{}; }

}  // namespace lorabake::LORABAKE_ISA
