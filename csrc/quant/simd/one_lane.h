// The interface of lanes.h with one lane, which is one CUDA thread. It compiles for the host too.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define LORABAKE_RULE __host__ __device__
#define LORABAKE_INLINE __host__ __device__ __forceinline__
#define LORABAKE_UNROLL(most) _Pragma("unroll")
#else
#define LORABAKE_RULE
#define LORABAKE_INLINE inline
#define LORABAKE_UNROLL(most)
#endif
#define LORABAKE_OUTLINE LORABAKE_RULE

namespace lorabake::LORABAKE_ISA {

inline constexpr int kLanes = 1;
inline constexpr float kMaxFloat = 0x1.fffffep127F;

using I = int32_t;
using U = uint32_t;

// A float whose comparisons give all bits or none, as a vector's do: the rules combine them with ~, & and |.
struct F {
  float value;

  F() = default;
  LORABAKE_INLINE constexpr F(float number) : value(number) {}
};

LORABAKE_INLINE F operator-(F a) { return -a.value; }
LORABAKE_INLINE F operator+(F a, F b) { return a.value + b.value; }
LORABAKE_INLINE F operator-(F a, F b) { return a.value - b.value; }
LORABAKE_INLINE F operator*(F a, F b) { return a.value * b.value; }
LORABAKE_INLINE F operator/(F a, F b) { return a.value / b.value; }
LORABAKE_INLINE F& operator+=(F& a, F b) { return a = a + b; }
LORABAKE_INLINE F& operator-=(F& a, F b) { return a = a - b; }
LORABAKE_INLINE F& operator*=(F& a, F b) { return a = a * b; }
LORABAKE_INLINE F& operator/=(F& a, F b) { return a = a / b; }
LORABAKE_INLINE I operator<(F a, F b) { return a.value < b.value ? -1 : 0; }
LORABAKE_INLINE I operator>(F a, F b) { return a.value > b.value ? -1 : 0; }
LORABAKE_INLINE I operator<=(F a, F b) { return a.value <= b.value ? -1 : 0; }
LORABAKE_INLINE I operator>=(F a, F b) { return a.value >= b.value ? -1 : 0; }
LORABAKE_INLINE I operator==(F a, F b) { return a.value == b.value ? -1 : 0; }
LORABAKE_INLINE I operator!=(F a, F b) { return a.value != b.value ? -1 : 0; }

LORABAKE_INLINE F splat(float value) { return value; }
LORABAKE_INLINE U bits_of(F a) { return __builtin_bit_cast(U, a.value); }
LORABAKE_INLINE F from_bits(U bits) { return __builtin_bit_cast(float, bits); }
LORABAKE_INLINE I as_signed(U value) { return static_cast<I>(value); }
LORABAKE_INLINE U as_unsigned(I value) { return static_cast<U>(value); }
LORABAKE_INLINE F to_float(I value) { return static_cast<float>(value); }
LORABAKE_INLINE I to_int(F a) { return static_cast<I>(a.value); }
LORABAKE_INLINE bool any(I mask) { return mask != 0; }

LORABAKE_INLINE F abs(F a) { return ::fabsf(a.value); }
LORABAKE_INLINE F with_sign_of(F sign, F magnitude) {
  return from_bits(bits_of(magnitude) | (bits_of(sign) & 0x80000000U));
}
LORABAKE_INLINE I is_finite(F a) { return abs(a) <= kMaxFloat; }
// Like x86's instructions, these give `b` if either is NaN.
LORABAKE_INLINE F min(F a, F b) { return a.value < b.value ? a : b; }
LORABAKE_INLINE F max(F a, F b) { return a.value > b.value ? a : b; }
LORABAKE_INLINE F sqrt(F a) { return ::sqrtf(a.value); }
LORABAKE_INLINE F floor(F a) { return ::floorf(a.value); }
LORABAKE_INLINE F nearest(F a) { return ::rintf(a.value); }

}  // namespace lorabake::LORABAKE_ISA
