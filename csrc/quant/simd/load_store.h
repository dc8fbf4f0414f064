// Loads, stores and transposes: between memory and lanes, and across lanes.
#pragma once

#include <utility>

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

template <class Vector>
LORABAKE_INLINE Vector load(const void* from) {
  Vector result;
  std::memcpy(&result, from, sizeof(result));
  return result;
}

template <class Vector>
LORABAKE_INLINE void store(void* to, Vector value) {
  std::memcpy(to, &value, sizeof(value));
}

// kLanes unsigned integers of 8, 16 or 32 bits. GCC 12 does the portable conversions in halves, or a lane at a time,
// hence the intrinsics.
template <class Word>
LORABAKE_INLINE U load_widened(const void* from) {
  if constexpr (sizeof(Word) == 4) return load<U>(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(Word) == 1)
    return __builtin_bit_cast(U, _mm512_maskz_cvtepu8_epi32(kEveryLane, load<__m128i>(from)));
  if constexpr (sizeof(Word) == 2)
    return __builtin_bit_cast(U, _mm512_maskz_cvtepu16_epi32(kEveryLane, load<__m256i>(from)));
#elif defined(__AVX2__)
  if constexpr (sizeof(Word) == 1)
    return __builtin_bit_cast(U, _mm256_cvtepu8_epi32(_mm_set_epi64x(0, load<int64_t>(from))));
  if constexpr (sizeof(Word) == 2) return __builtin_bit_cast(U, _mm256_cvtepu16_epi32(load<__m128i>(from)));
#endif
  typedef Word Narrow __attribute__((vector_size(sizeof(Word) * kLanes)));  // NOLINT(modernize-use-using): GCC needs it
  return __builtin_convertvector(load<Narrow>(from), U);
}

// The low bits of each lane.
template <class Word>
LORABAKE_INLINE void store_narrowed(void* to, U value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Word) == 1) {
    store(to, _mm512_maskz_cvtepi32_epi8(kEveryLane, __builtin_bit_cast(__m512i, value)));
    return;
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Word) == 1) {
    const auto words = __builtin_bit_cast(__m256i, value & 0xFFU);
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    store(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
    return;
  }
#endif
  typedef Word Narrow __attribute__((vector_size(sizeof(Word) * kLanes)));  // NOLINT(modernize-use-using): GCC needs it
  store(to, __builtin_convertvector(value, Narrow));
}

LORABAKE_INLINE U lane_numbers() {
  U result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = lane;
  return result;
}

template <int Mask, int... Lane>
LORABAKE_INLINE F swap_lanes(F value, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(value, value, (Lane ^ Mask)...);
#else
  return __builtin_shuffle(value, I{(Lane ^ Mask)...});
#endif
}

// Lane i takes the value of lane i ^ Mask.
template <int Mask>
LORABAKE_INLINE F swap_lanes(F value) {
  return swap_lanes<Mask % kLanes>(value, std::make_integer_sequence<int, kLanes>());
}

LORABAKE_INLINE float sum_of_lanes(F value) {
  if constexpr (kLanes > 8) value += swap_lanes<8>(value);
  if constexpr (kLanes > 4) value += swap_lanes<4>(value);
  value += swap_lanes<2>(value);
  return value[0] + value[1];
}

// Within each run of Run lanes: a[Start], b[Start], a[Start + 1], b[Start + 1], ...
template <int Run, int Start, int... Lane>
LORABAKE_INLINE U interleave(U a, U b, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane / Run * Run + Start + Lane % Run / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, U{(Lane / Run * Run + Start + Lane % Run / 2 + Lane % 2 * kLanes)...});
#endif
}

// Within each run of four lanes: a[Start], a[Start + 2], b[Start], b[Start + 2]
template <int Start, int... Lane>
LORABAKE_INLINE F every_other(F a, F b, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane / 4 * 4 + Start + Lane % 2 * 2 + Lane / 2 % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, I{(Lane / 4 * 4 + Start + Lane % 2 * 2 + Lane / 2 % 2 * kLanes)...});
#endif
}

// from[0], from[1], from[0], from[1], ...
LORABAKE_INLINE F splat_pair(const float* from) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(F))));
  return __builtin_bit_cast(F, load<uint64_t>(from) + Pairs{});
}

// Transposes the squares of Side lanes that lie side by side in Side rows. Each round of interleaving rotates the bits
// of an element's (row, lane) index by one.
template <int Side>
LORABAKE_INLINE void transpose_squares(U* rows) {
  constexpr auto kIndices = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int round = 1; round < Side; round *= 2) {
    U mixed[Side];
#pragma GCC unroll 16
    for (int i = 0; i < Side; i += 2) {
      mixed[i] = interleave<Side, 0>(rows[i / 2], rows[(i + Side) / 2], kIndices);
      mixed[i + 1] = interleave<Side, Side / 2>(rows[i / 2], rows[(i + Side) / 2], kIndices);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) rows[i] = mixed[i];
  }
}

// Loads and transposes the square whose rows are at `row_at(0)` and so on.
template <class RowAt>
LORABAKE_INLINE void load_transposed(U (&rows)[kLanes], RowAt row_at) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 interleaves only within each half of a register. So two quarters change places as they are loaded, and each is
  // turned in itself.
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const __m256i upper = _mm256_castsi128_si256(load<__m128i>(row_at(i % 4) + i / 4 * 16));
    rows[i] = __builtin_bit_cast(U, _mm256_inserti128_si256(upper, load<__m128i>(row_at(i % 4 + 4) + i / 4 * 16), 1));
  }
  transpose_squares<4>(rows);
  transpose_squares<4>(rows + 4);
#else
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = load<U>(row_at(lane));
  transpose_squares<kLanes>(rows);
#endif
}

// Word w of row r goes to lane r of columns[w]. Lanes past the last row repeat it. `words` is a multiple of kLanes.
// Returns the bits that are set in any word of each row.
[[gnu::noinline]] inline U rows_to_lanes(const void* from, int64_t row_bytes, int rows, void* columns, int words) {
  const uint8_t* starts[kLanes];
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    starts[lane] = static_cast<const uint8_t*>(from) + (lane < rows ? lane : rows - 1) * row_bytes;
  }
  U any_bits = {};
  for (int64_t word = 0; word < words; word += kLanes) {
    U square[kLanes];
    load_transposed(square, [&](int lane) { return starts[lane] + 4 * word; });
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      store(static_cast<U*>(columns) + word + i, square[i]);
      any_bits |= square[i];
    }
  }
  return any_bits;
}

// The reverse, for the first `rows` lanes.
[[gnu::noinline]] inline void lanes_to_rows(const void* columns, int words, void* to, int64_t row_bytes, int rows) {
  for (int64_t word = 0; word < words; word += kLanes) {
    U square[kLanes];
    load_transposed(square, [&](int i) { return static_cast<const uint8_t*>(columns) + (word + i) * sizeof(U); });
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < rows) store(static_cast<uint8_t*>(to) + lane * row_bytes + 4 * word, square[lane]);
    }
  }
}

}  // namespace lorabake::LORABAKE_ISA
