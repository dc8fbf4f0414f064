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
  if constexpr (sizeof(Word) == 2) {
    store(to, _mm512_maskz_cvtepi32_epi16(kEveryLane, __builtin_bit_cast(__m512i, value)));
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

// The bits of the largest magnitude, which order NaN above infinity.
LORABAKE_INLINE I largest_magnitude_bits(const F* values, int count) {
  I largest = {};
  LORABAKE_UNROLL(4)
  for (int i = 0; i < count; ++i) {
    const I bits = as_signed(bits_of(abs(values[i])));
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

// Within each run of four lanes: a[Start], b[Start], a[Start + 1], b[Start + 1], ...
template <int Start, int... Lane>
LORABAKE_INLINE U interleave(U a, U b, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane / 4 * 4 + Start + Lane % 4 / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, U{(Lane / 4 * 4 + Start + Lane % 4 / 2 + Lane % 2 * kLanes)...});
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
LORABAKE_INLINE U splat_two_words(const void* from) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(F))));
  return __builtin_bit_cast(U, load<uint64_t>(from) + Pairs{});
}

// Transposes go by runs of four lanes: loads and stores move those about, and shuffles work only within them.
inline constexpr int kRuns = kLanes / 4;

// Transposes the squares that lie side by side in four rows. Each round of interleaving rotates the bits of an
// element's (row, lane) index by one.
LORABAKE_INLINE void transpose_runs(U (&rows)[4]) {
  constexpr auto kIndices = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 2
  for (int round = 0; round < 2; ++round) {
    const U mixed[4] = {interleave<0>(rows[0], rows[2], kIndices), interleave<2>(rows[0], rows[2], kIndices),
                        interleave<0>(rows[1], rows[3], kIndices), interleave<2>(rows[1], rows[3], kIndices)};
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) rows[i] = mixed[i];
  }
}

// The runs at `offset` in every fourth of these rows.
LORABAKE_INLINE U load_runs(const uint8_t* const* rows, int64_t offset) {
#if defined(__AVX512F__)
  __m512i runs = _mm512_maskz_broadcast_i32x4(kEveryLane, load<__m128i>(rows[0] + offset));
#pragma GCC unroll 3
  for (int run = 1; run < kRuns; ++run)
    runs = _mm512_mask_broadcast_i32x4(runs, 15U << 4 * run, load<__m128i>(rows[4 * run] + offset));
  return __builtin_bit_cast(U, runs);
#elif defined(__AVX2__)
  const __m256i first = _mm256_castsi128_si256(load<__m128i>(rows[0] + offset));
  return __builtin_bit_cast(U, _mm256_inserti128_si256(first, load<__m128i>(rows[4] + offset), 1));
#else
  return load<U>(rows[0] + offset);
#endif
}

// The first bytes of one run.
template <int Bytes>
LORABAKE_INLINE void store_run(uint8_t* to, U value, int run) {
#if defined(__AVX512F__)
  const auto whole = __builtin_bit_cast(__m512i, value);
  const __m128i runs[] = {
      _mm512_maskz_extracti32x4_epi32(0xFF, whole, 0), _mm512_maskz_extracti32x4_epi32(0xFF, whole, 1),
      _mm512_maskz_extracti32x4_epi32(0xFF, whole, 2), _mm512_maskz_extracti32x4_epi32(0xFF, whole, 3)};
#elif defined(__AVX2__)
  const auto whole = __builtin_bit_cast(__m256i, value);
  const __m128i runs[] = {_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)};
#else
  const U runs[] = {value};
#endif
  std::memcpy(to, &runs[run], Bytes);
}

// Word w of row r goes to lane r of columns[w]. Lanes past the last row repeat it. Where `bytes` is no multiple of 16,
// the last four words are the last 16 bytes.
[[gnu::noinline]] inline void rows_to_lanes(const void* from, int64_t row_bytes, int rows, void* columns,
                                            int64_t bytes) {
  const uint8_t* starts[kLanes];
  const auto* start = static_cast<const uint8_t*>(from);
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; start += ++lane < rows ? row_bytes : 0) starts[lane] = start;
  for (int64_t word = 0; 4 * word < bytes; word += 4) {
    const int64_t offset = 4 * word < bytes - 16 ? 4 * word : bytes - 16;
    U square[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) square[i] = load_runs(starts + i, offset);
    transpose_runs(square);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) store(static_cast<U*>(columns) + word + i, square[i]);
  }
}

// The reverse, for so many bytes of the chosen lanes among the first `rows`.
template <int Bytes>
[[gnu::noinline]] void lanes_to_rows(const void* columns, void* to, int64_t row_bytes, int rows, I chosen) {
  uint8_t unwanted[Bytes];
  uint8_t* starts[kLanes];
  if (rows == kLanes && !any(~chosen)) [[likely]] {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) starts[lane] = static_cast<uint8_t*>(to) + lane * row_bytes;
  } else {
    for (int lane = 0; lane < kLanes; ++lane)
      starts[lane] = lane < rows && chosen[lane] != 0 ? static_cast<uint8_t*>(to) + lane * row_bytes : unwanted;
  }
  // A cache line of each row at a time where there is one, since the rows may all fall into the same set.
  constexpr int kSquares = Bytes % 64 == 0 ? 4 : 1;
  const auto store_squares = [&]<int Count>(int64_t offset) {
    U squares[kSquares][4];
#pragma GCC unroll 4
    for (int j = 0; j < kSquares; ++j) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        squares[j][i] = 4 * i < Count ? load<U>(static_cast<const U*>(columns) + offset / 4 + 4 * j + i) : U{};
      transpose_runs(squares[j]);
    }
#pragma GCC unroll 64
    for (int i = 0; i < kLanes * kSquares; ++i) {
      const int row = i / kSquares;
      store_run<Count>(starts[row] + offset + i % kSquares * 16, squares[i % kSquares][row % 4], row / 4);
    }
  };
  for (int64_t offset = 0; offset + 16 <= Bytes; offset += 16 * kSquares) store_squares.template operator()<16>(offset);
  if constexpr (Bytes % 16 != 0) store_squares.template operator()<Bytes % 16>(Bytes - Bytes % 16);
}

}  // namespace lorabake::LORABAKE_ISA
