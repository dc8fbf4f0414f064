// The fused kernel: each thread computes the low-rank change to a tile of weights and rounds it in.
//
// Threads share nothing and never wait for each other, so the tests' emulator runs this very code on the host.
#pragma once

#include <type_traits>

#include "device/cuda/launch.h"
#include "quant/rounding/auto.h"

namespace lorabake::LORABAKE_ISA {

using cuda::Launch;

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 4 * kWarp;

// Elements that are aligned for the widest loads and stores.
template <class Element, int Count>
struct alignas(Count * sizeof(Element) < cuda::kAlignment ? Count * sizeof(Element) : cuda::kAlignment) AlignedArray {
  Element values[Count];
};

template <class Unit, class Byte>
LORABAKE_INLINE Unit& at(Byte* address) {
#ifndef __CUDACC__
  if (reinterpret_cast<uintptr_t>(address) % alignof(Unit) != 0) __builtin_trap();  // as a device would
#endif
  return *reinterpret_cast<Unit*>(address);
}

// Adds the pieces' products to the sums of the tile at this row and column. The factors come through the cache: a warp
// reads one of them side by side, and the same values of the other.
template <int Rows, int Columns>
LORABAKE_INLINE void add_products(const Launch& launch, int row, int column, float (&sums)[Rows][Columns]) {
  static_assert(cuda::kPieceRows % Rows == 0 && cuda::kPieceColumns % Columns == 0);
  for (int index = 0; index < launch.piece_count; ++index) {
    const cuda::Piece piece = launch.pieces[index];
    const int own_row = row - piece.first_row;
    const int own_column = column - piece.first_column;
    if (own_row < 0 || own_row >= piece.rows || own_column < 0 || own_column >= piece.columns) continue;
    const float* up = launch.factors + piece.up + own_row;
    const float* down = launch.factors + piece.down + own_column;
    for (int k = 0; k < piece.rank; ++k, up += piece.rows, down += piece.columns) {
      const auto left = at<const AlignedArray<float, Rows>>(up);
      const auto right = at<const AlignedArray<float, Columns>>(down);
      LORABAKE_UNROLL(8)
      for (int i = 0; i < Rows; ++i) {
        LORABAKE_UNROLL(32)
        for (int j = 0; j < Columns; ++j) sums[i][j] = ::fmaf(left.values[i], right.values[j], sums[i][j]);
      }
    }
  }
}

LORABAKE_INLINE void flag_error(const Launch& launch, I was_finite) {
  (any(was_finite) ? launch.errors->overflows : launch.errors->is_damaged) = 1;
}

// A thread keeps 8 by 8 sums in registers. A warp lies along the rows, so its loads and stores are contiguous.
template <class Format>
class FloatKernel {
 public:
  static constexpr int kRows = 8;
  static constexpr int kColumns = 8;
  static constexpr bool kIsWarpAcross = true;

  LORABAKE_INLINE static void merge(const Launch& launch, int row, int column) {
    float sums[kRows][kColumns] = {};
    add_products(launch, row, column, sums);
    const int64_t first = int64_t{row} * launch.width + column;
    // All loads come first: the compiler may not move one above a store, which could be to the same place.
    Words words[kRows] = {};
    LORABAKE_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      if (row + i < launch.rows) load(launch, first + int64_t{i} * launch.width, column, words[i]);
    }
    LORABAKE_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      const int64_t index = first + int64_t{i} * launch.width;
      if (row + i >= launch.rows) continue;
      LORABAKE_UNROLL(8)
      for (int j = 0; j < kColumns; ++j) words[i].values[j] = add(launch, words[i].values[j], sums[i][j], index + j);
      store(launch, index, column, words[i]);
    }
  }

 private:
  using Word = typename Format::Word;
  using Words = AlignedArray<Word, kColumns>;

  LORABAKE_INLINE static void load(const Launch& launch, int64_t index, int column, Words& words) {
    const uint8_t* from = launch.source + index * sizeof(Word);
    if (launch.width % kColumns == 0) {
      words = at<const Words>(from);
      return;
    }
    LORABAKE_UNROLL(8)
    for (int j = 0; j < kColumns; ++j) {
      if (column + j < launch.width) words.values[j] = at<const Word>(from + j * sizeof(Word));
    }
  }

  LORABAKE_INLINE static void store(const Launch& launch, int64_t index, int column, const Words& words) {
    uint8_t* to = launch.destination + index * sizeof(Word);
    if (launch.width % kColumns == 0) {
      at<Words>(to) = words;
      return;
    }
    LORABAKE_UNROLL(8)
    for (int j = 0; j < kColumns; ++j) {
      if (column + j < launch.width) at<Word>(to + j * sizeof(Word)) = words.values[j];
    }
  }

  LORABAKE_INLINE static Word add(const Launch& launch, Word old, float change, int64_t index) {
    if (change == 0) return old;
    const F weight = Format::value_of(old);
    const F sum = launch.rounding == Rounding::kStochastic
                      ? Format::add_stochastically(weight, change, Rng(launch.seed, static_cast<U>(index)).first())
                      : weight + change;
    if (!any(abs(sum) <= Format::kMaxRounded)) flag_error(launch, is_finite(weight));
    return static_cast<Word>(Format::nearest_bits(sum));
  }
};

// A thread has one block, as a lane of the CPU's codec has. A warp lies down the columns, and so shares `down`.
template <class QuantFormat>
class BlockKernel {
 public:
  static constexpr int kRows = 1;
  static constexpr int kColumns = QuantFormat::kWeights;
  static constexpr bool kIsWarpAcross = false;

  LORABAKE_INLINE static void merge(const Launch& launch, int row, int column) {
    F delta[QuantFormat::kWeights];
    I is_changed = 0;
    I can_change_fit = ~0;
    for (int start = 0; start < QuantFormat::kWeights; start += cuda::kPieceColumns) {
      float sums[1][cuda::kPieceColumns] = {};
      add_products(launch, row, column + start, sums);
      LORABAKE_UNROLL(32)
      for (int j = 0; j < cuda::kPieceColumns; ++j) {
        const F change = delta[start + j] = sums[0][j];
        is_changed |= change != 0.0F;
        can_change_fit &= abs(change) <= kMaxBlockDelta;
      }
    }
    if (!any(is_changed) && launch.source == launch.destination) return;

    const int64_t index = (int64_t{row} * launch.width + column) / QuantFormat::kWeights;
    Words words = load(launch.source + index * QuantFormat::kBytes);
    if (any(is_changed)) words = add(launch, words, delta, index);
    if (!any(can_change_fit)) launch.errors->overflows = 1;
    store(launch.destination + index * QuantFormat::kBytes, words);
  }

 private:
  // The widest that every block's address is a multiple of.
  using Unit = std::conditional_t<QuantFormat::kBytes % 4 == 0, uint32_t, uint16_t>;
  static constexpr int kUnitBytes = sizeof(Unit);
  static_assert(QuantFormat::kBytes % kUnitBytes == 0);

  struct Words {
    U values[(QuantFormat::kBytes + 3) / 4] = {};
  };

  LORABAKE_INLINE static Words load(const uint8_t* from) {
    Words words;
    LORABAKE_UNROLL(128)
    for (int byte = 0; byte < QuantFormat::kBytes; byte += kUnitBytes)
      words.values[byte / 4] |= U{at<const Unit>(from + byte)} << static_cast<U>(byte % 4 * 8);
    return words;
  }

  LORABAKE_INLINE static void store(uint8_t* to, const Words& words) {
    LORABAKE_UNROLL(128)
    for (int byte = 0; byte < QuantFormat::kBytes; byte += kUnitBytes)
      at<Unit>(to + byte) = static_cast<Unit>(words.values[byte / 4] >> static_cast<U>(byte % 4 * 8));
  }

  LORABAKE_INLINE static Words add(const Launch& launch, const Words& old, const F (&delta)[QuantFormat::kWeights],
                                   int64_t index) {
    CodedBlock<QuantFormat> block;
    block.unpack(old.values);
    const I was_finite = block.is_finite();
    const Rng rng(launch.seed, static_cast<U>(index));
    if (launch.rounding == Rounding::kStochastic) {
      round_stochastically(block, old.values, delta, ~I{}, rng);
    } else {
      const bool is_unamplified = launch.rounding == Rounding::kAutoUnamplified;
      FixedPointRounder<QuantFormat> rounder;
      rounder.block = block;
      rounder.rng = rng;
      FixedPointRounder<QuantFormat>::round(&rounder, 1, [&](int first) { return delta + first; }, is_unamplified);
      if (!any(rounder.is_left() | rounder.is_changed())) return old;
      block = rounder.block;
      round_by_delta_size(block, old.values, delta, rounder.is_left(), rounder.is_large(), rng, UniformImportance{},
                          is_unamplified);
    }
    if (!any(was_finite & block.is_finite())) flag_error(launch, was_finite);
    Words words;
    block.pack(words.values);
    return words;
  }
};

// One dimension of thread blocks, along the rows first.
template <class Kernel>
struct Geometry {
  static constexpr int kThreadsAcross = Kernel::kIsWarpAcross ? kWarp : kBlockThreads / kWarp;
  static constexpr int kRows = kBlockThreads / kThreadsAcross * Kernel::kRows;
  static constexpr int kColumns = kThreadsAcross * Kernel::kColumns;

  LORABAKE_INLINE static int blocks_across(const Launch& launch) { return (launch.width + kColumns - 1) / kColumns; }
  static int block_count(const Launch& launch) { return blocks_across(launch) * ((launch.rows + kRows - 1) / kRows); }

  LORABAKE_INLINE static void run_thread(const Launch& launch, int block, int thread) {
    const int across = Kernel::kIsWarpAcross ? thread % kWarp : thread / kWarp;
    const int down = Kernel::kIsWarpAcross ? thread / kWarp : thread % kWarp;
    const int row = block / blocks_across(launch) * kRows + down * Kernel::kRows;
    const int column = block % blocks_across(launch) * kColumns + across * Kernel::kColumns;
    if (row < launch.rows && column < launch.width) Kernel::merge(launch, row, column);
  }
};

template <class Format>
concept HasBlocks = requires { Format::kSubBlocks; };

template <class Format>
using KernelFor = std::conditional_t<HasBlocks<Format>, BlockKernel<Format>, FloatKernel<Format>>;

// Calls visit(Geometry<Kernel>()) with the kernel of the launch's type.
template <class Visit>
void dispatch(const Launch& launch, Visit visit) {
  int type = 0;
  // NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define LORABAKE_VISIT(Format) \
  if (type++ == launch.type) visit(Geometry<KernelFor<Format>>());
  // NOLINTEND(bugprone-macro-parentheses)
  LORABAKE_FUSED_TYPES(LORABAKE_VISIT)
#undef LORABAKE_VISIT
}

}  // namespace lorabake::LORABAKE_ISA
