// Rows of quantized blocks: one block to a lane, taken from kLanes rows at the same columns.
//
// Turned this way, a sum over a block is a plain running sum, a division is shared by kLanes blocks, and what is
// known of a column is one number for all lanes.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/rounding/block.h"
#include "quant/rounding/nearest.h"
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
    if (any(~(fits & is_finite(from_bits(as_unsigned(largest_magnitude_bits(weights, QuantFormat::kWeights)))))))
      return false;
    store_blocks(block, fits, data + first * QuantFormat::kBytes, QuantFormat::kBytes, lanes);
  }
  return true;
}

}  // namespace lorabake::LORABAKE_ISA
