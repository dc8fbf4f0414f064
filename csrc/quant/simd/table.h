// A table of sixteen floats, which each lane reads at an index of its own.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

inline constexpr int kTableSize = 16;

LORABAKE_INLINE F look_up(const float* table, U index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(kEveryLane, __builtin_bit_cast(__m512i, index), _mm512_loadu_ps(table));
#elif defined(__AVX2__)
  const auto indices = __builtin_bit_cast(__m256i, index);
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), indices),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), indices), from_bits(index << 28U));
#elif defined(__aarch64__)
  const auto bytes = __builtin_bit_cast(uint8x16_t, index * 0x04040404U + 0x03020100U);
  return __builtin_bit_cast(F, vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table)), bytes));
#else
  return F{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

// In an ascending table: the last index whose entry `is_passed`, or else 0.
template <class IsPassed>
LORABAKE_INLINE U last_passed(const float* table, IsPassed is_passed) {
  U index = is_passed(splat(table[8])) ? U{} + 8U : U{};
  index = is_passed(look_up(table, index + 4U)) ? index + 4U : index;
  index = is_passed(look_up(table, index + 2U)) ? index + 2U : index;
  return is_passed(look_up(table, index + 1U)) ? index + 1U : index;
}

}  // namespace lorabake::LORABAKE_ISA
