// Rows of quantized blocks: one block to a lane, taken from kLanes rows at the same columns.
//
// Turned this way, a sum over a block is a plain running sum, a division is shared by kLanes blocks, and what is
// known of a column is one number for all lanes.
#pragma once

#include "quant/kernels/change_in_lanes.h"
#include "quant/kernels/kernels.h"
#include "quant/rounding/auto.h"
#include "quant/rounding/block.h"
#include "quant/rounding/nearest.h"
#include "quant/rounding/stochastic.h"
#include "quant/simd/load_store.h"

namespace lorabake::LORABAKE_ISA {

// A block's 32-bit words, up to a whole number of transposed squares.
template <class QuantFormat>
inline constexpr int kPaddedWords = (QuantFormat::kBytes + 15) / 16 * 4;

LORABAKE_INLINE int lanes_in_use(int64_t rows_left) {
  return rows_left < kLanes ? static_cast<int>(rows_left) : kLanes;
}

template <template <class> class AnyBlock, class QuantFormat>
LORABAKE_INLINE void load_blocks(const uint8_t* data, int64_t row_bytes, int rows, U* words,
                                 AnyBlock<QuantFormat>& block) {
  rows_to_lanes(data, row_bytes, rows, words, QuantFormat::kBytes);
  // Nothing past the block was read, so its last bytes came with some of those before.
  constexpr int kRepeated = 4 * kPaddedWords<QuantFormat> - QuantFormat::kBytes;
  constexpr uint32_t kShift = kRepeated % 4 * 8;
  U* last = words + kPaddedWords<QuantFormat> - 4;
  LORABAKE_UNROLL(4)
  for (int to = 0, from = kRepeated / 4; from < 4 && kRepeated != 0; ++to, ++from)
    last[to] = last[from] >> kShift | (kShift != 0 && from < 3 ? last[from + 1] << (32 - kShift) % 32 : U{});
  block.unpack(words);
}

template <template <class> class AnyBlock, class QuantFormat>
LORABAKE_INLINE void store_blocks(const AnyBlock<QuantFormat>& block, I chosen, uint8_t* data, int64_t row_bytes,
                                  int rows) {
  U words[kPaddedWords<QuantFormat>];
  block.pack(words);
  lanes_to_rows<QuantFormat::kBytes>(words, data, row_bytes, rows, chosen);
}

template <class QuantFormat>
void decode_blocks(const uint8_t* data, int64_t row_bytes, float* values, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int lanes = lanes_in_use(rows - row);
    for (int64_t column = 0; column < columns; column += QuantFormat::kWeights) {
      U words[kPaddedWords<QuantFormat>];
      Block<QuantFormat> block;
      load_blocks(data + row * row_bytes + column / QuantFormat::kWeights * QuantFormat::kBytes, row_bytes, lanes,
                  words, block);
      F weights[QuantFormat::kWeights];
      block.values(weights);
      lanes_to_rows<sizeof(float[QuantFormat::kWeights])>(weights, values + row * columns + column,
                                                          columns * int64_t{sizeof(float)}, lanes, ~I{});
    }
  }
}

// The bits of the largest magnitude, which order NaN above infinity.
template <int Count>
LORABAKE_INLINE I largest_magnitude_bits(const F (&values)[Count]) {
  I largest = {};
  LORABAKE_UNROLL(4)
  for (const F value : values) {
    const I bits = as_signed(bits_of(abs(value)));
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

// Up to kLanes blocks, one below the other, while their change is rounded into them.
template <class QuantFormat>
struct BlockLanes {
  U words[kPaddedWords<QuantFormat>];  // before the change
  CodedBlock<QuantFormat> block;
  I is_changed;
  I can_fit;
};

// Rounds the change into the chosen lanes, by the rules that take it whole and in f32.
template <class QuantFormat>
[[gnu::noinline]] void round_in_f32(const EncodeArgs& args, const ChangeInLanes& change, int64_t column, const Rng& rng,
                                    I chosen, BlockLanes<QuantFormat>& lanes) {
  F delta[QuantFormat::kWeights];
  for (int first = 0; first < QuantFormat::kWeights; first += kPanelColumns)
    change.panel(column + first, delta + first);
  const I largest = largest_magnitude_bits(delta);
  lanes.can_fit &= from_bits(as_unsigned(largest)) <= kMaxBlockDelta;
  if (args.growth != nullptr) lanes.block.blend(chosen, CodedBlock<QuantFormat>::of(lanes.words));  // if it only grows
  chosen &= largest != 0;
  lanes.is_changed |= chosen;
  if (!any(chosen)) return;
  const auto by_size = [&](const auto& importance) {
    return rounded_by_delta_size<QuantFormat>(lanes.words, delta, chosen, rng, importance,
                                              args.rounding == Rounding::kAutoUnamplified);
  };
  lanes.block.blend(chosen, args.rounding == Rounding::kStochastic
                                ? rounded_stochastically<QuantFormat>(lanes.words, delta, rng)
                            : args.importance == nullptr
                                ? by_size(UniformImportance{})
                                : by_size(ColumnImportance<QuantFormat::kWeights>(args.importance + column)));
}

// Asks for the bytes that lie a little further on in the blocks' rows: a share of them for each panel from `first` on,
// since a processor can wait for only a dozen lines at a time.
template <class QuantFormat>
LORABAKE_INLINE void prefetch_share(const EncodeArgs& args, int64_t offset, int first) {
  constexpr int kLine = 64;
  constexpr int kAhead = QuantFormat::kBytes < kLine ? 2 * kLine : QuantFormat::kBytes + kLine;
  constexpr int kPanels = QuantFormat::kWeights / kPanelColumns;
  const auto address = [&](const uint8_t* start, int lane) {
    return reinterpret_cast<uintptr_t>(start) + offset + lane * args.row_bytes + kAhead;
  };
  for (int lane = first / kPanelColumns; lane < kLanes; lane += kPanels) {
    LORABAKE_UNROLL(4)
    for (int line = 0; line < QuantFormat::kBytes; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address(args.source, lane) + line), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(address(args.data, lane) + line), 0, 2);
    }
  }
}

// False if a result does not fit.
template <class QuantFormat>
bool encode_block_lanes(const EncodeArgs& args, const ChangeInLanes& change, int64_t row, int64_t column) {
  const int rows = lanes_in_use(args.rows - row);
  const int64_t offset = row * args.row_bytes + column / QuantFormat::kWeights * QuantFormat::kBytes;
  uint8_t* data = args.data + offset;
  BlockLanes<QuantFormat> lanes;
  load_blocks(args.source != nullptr ? args.source + offset : data, args.row_bytes, rows, lanes.words, lanes.block);
  const auto first_block =
      static_cast<uint32_t>((args.first_index + row * args.row_stride + column) / QuantFormat::kWeights);
  const U positions = first_block + lane_numbers() * static_cast<uint32_t>(args.row_stride / QuantFormat::kWeights);
  lanes.is_changed = I{};
  lanes.can_fit = lanes.block.is_finite();
  if (args.growth != nullptr) {
    F growth = {};
    const int64_t blocks = args.columns / QuantFormat::kWeights;
    for (int lane = 0; lane < rows; ++lane)
      growth[lane] = args.growth[(row + lane) * blocks + column / QuantFormat::kWeights];
    grow_block(lanes.block, growth, Rng(~args.seed, positions));
    lanes.is_changed = growth != 0.0F;
    lanes.can_fit &= lanes.block.is_finite();
    lanes.block.pack(lanes.words);
  }

  const Rng rng(args.seed, positions);
  I is_left = ~I{};
  if constexpr (QuantFormat::Quants::kIsUniform) {
    if (args.rounding != Rounding::kStochastic && args.importance == nullptr) {
      static_assert(kChangeColumns == kPanelColumns);
      F panel[kPanelColumns];
      FixedPointRounder<QuantFormat> rounder(args.rounding == Rounding::kAutoUnamplified);
      const auto panel_at = [&](int first) {
        if (args.source != nullptr) prefetch_share<QuantFormat>(args, offset, first);
        return change.panel(column + first, panel);
      };
      is_left = rounder.round(lanes.block, panel_at, rng);
      lanes.is_changed |= rounder.is_changed() & ~is_left;
    }
  }
  if (any(is_left)) round_in_f32(args, change, column, rng, is_left, lanes);
  store_blocks(lanes.block, lanes.is_changed, data, args.row_bytes, rows);
  if (args.source != nullptr && any(~lanes.is_changed)) {
    for (int lane = 0; lane < rows; ++lane) {
      const int64_t own = offset + lane * args.row_bytes;
      if (lanes.is_changed[lane] == 0) std::memcpy(args.data + own, args.source + own, QuantFormat::kBytes);
    }
  }
  return !any(lanes.is_changed & ~(lanes.can_fit & lanes.block.is_finite()));
}

template <class QuantFormat>
bool encode_blocks(const EncodeArgs& args) {
  static_assert(QuantFormat::kWeights % kPanelColumns == 0);
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    const ChangeInLanes change(args, row, lanes_in_use(args.rows - row));
    for (int64_t column = 0; column < args.columns; column += QuantFormat::kWeights) {
      if (!encode_block_lanes<QuantFormat>(args, change, row, column)) return false;
    }
  }
  return true;
}

template <class QuantFormat>
void row_squares(const EncodeArgs& args, float* squares) {
  using Quants = typename QuantFormat::Quants;
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    const int rows = lanes_in_use(args.rows - row);
    const ChangeInLanes change(args, row, rows);
    const uint8_t* data = (args.source != nullptr ? args.source : args.data) + row * args.row_bytes;
    F total = {};
    for (int64_t column = 0; column < args.columns; column += QuantFormat::kWeights, data += QuantFormat::kBytes) {
      U words[kPaddedWords<QuantFormat>];
      CodedBlock<QuantFormat> block;
      load_blocks(data, args.row_bytes, rows, words, block);
      F sums[4] = {};
      F delta[kPanelColumns];
      for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
        if (i % kPanelColumns == 0) change.panel(column + i, delta);
        const F step = block.step(sub_block);
        const F offset = block.offset(sub_block);
        for (int n = 0; n < QuantFormat::kSubBlockWeights; n += 4, i += 4) {
          const U quad = block.quads[i / 4] ^ kEachByte * Quants::kSignBit;
          LORABAKE_UNROLL(4)
          for (int k = 0; k < 4; ++k) {
            const F value = step * Quants::quant_of(quad >> 8U * k & 0xFFU) - offset + delta[i % kPanelColumns + k];
            sums[k] += value * value;
          }
        }
      }
      total += sums[0] + sums[1] + (sums[2] + sums[3]);
    }
    std::memcpy(squares + row, &total, rows * sizeof(float));
  }
}

// Rows do not matter here, so the lanes take blocks that follow one another.
template <ScaledByExtremes QuantFormat>
bool quantize_blocks(const float* values, uint8_t* data, int64_t count) {
  const int64_t blocks = count / QuantFormat::kWeights;
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const int lanes = lanes_in_use(blocks - first);
    F weights[QuantFormat::kWeights];
    rows_to_lanes(values + first * QuantFormat::kWeights, sizeof(float[QuantFormat::kWeights]), lanes, weights,
                  sizeof(float[QuantFormat::kWeights]));
    Block<QuantFormat> block;
    quantize_nearest(block, weights);
    const I fits = max(abs(block.scale), abs(block.minimum)) <= F16::kMaxRounded;
    if (any(~(fits & is_finite(from_bits(as_unsigned(largest_magnitude_bits(weights))))))) return false;
    store_blocks(block, fits, data + first * QuantFormat::kBytes, QuantFormat::kBytes, lanes);
  }
  return true;
}

}  // namespace lorabake::LORABAKE_ISA
