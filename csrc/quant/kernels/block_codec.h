// Rows of quantized blocks: one block to a lane, taken from kLanes rows at the same columns.
//
// Turned this way, a sum over a block is a plain running sum, a division is shared by kLanes blocks, and what is
// known of a column is one number for all lanes.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/kernels/products.h"
#include "quant/rounding/auto.h"
#include "quant/rounding/block.h"
#include "quant/rounding/nearest.h"
#include "quant/rounding/stochastic.h"
#include "quant/simd/load_store.h"

namespace lorabake::LORABAKE_ISA {

// A block's 32-bit words, up to a whole number of transposed squares.
template <class QuantFormat>
inline constexpr int kPaddedWords = (QuantFormat::kBytes + 4 * kLanes - 1) / (4 * kLanes) * kLanes;

LORABAKE_INLINE int lanes_in_use(int64_t rows_left) {
  return rows_left < kLanes ? static_cast<int>(rows_left) : kLanes;
}

template <template <class> class AnyBlock, class QuantFormat>
LORABAKE_INLINE void load_blocks(const uint8_t* data, int64_t row_bytes, int rows, U* words,
                                 AnyBlock<QuantFormat>& block) {
  static_assert(sizeof(uint32_t[kPaddedWords<QuantFormat>]) <= QuantFormat::kBytes + kBlockPadding);
  rows_to_lanes(data, row_bytes, rows, words, kPaddedWords<QuantFormat>);
  block.unpack(words);
}

template <template <class> class AnyBlock, class QuantFormat>
LORABAKE_INLINE void store_blocks(const AnyBlock<QuantFormat>& block, I chosen, uint8_t* data, int64_t row_bytes,
                                  int rows) {
  U words[kPaddedWords<QuantFormat>];
  for (int word = QuantFormat::kBytes / 4; word < kPaddedWords<QuantFormat>; ++word) words[word] = U{};
  block.pack(words);
  uint32_t packed[kLanes][kPaddedWords<QuantFormat>];
  lanes_to_rows(words, kPaddedWords<QuantFormat>, packed, sizeof(packed[0]), kLanes);
  for (int row = 0; row < rows; ++row) {
    if (chosen[row] != 0) std::memcpy(data + row * row_bytes, packed[row], QuantFormat::kBytes);
  }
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
      lanes_to_rows(weights, QuantFormat::kWeights, values + row * columns + column, columns * int64_t{sizeof(float)},
                    lanes);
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

// Rounds the change into up to kLanes blocks, one below the other. False if a result does not fit.
template <class QuantFormat>
bool encode_block_lanes(const EncodeArgs& args, const ProductInLanes& product, int64_t row, int64_t column) {
  const int lanes = lanes_in_use(args.rows - row);
  F delta[QuantFormat::kWeights];
  const U any_bits = args.product != nullptr
                         ? product.columns(column, QuantFormat::kWeights, delta)
                         : rows_to_lanes(args.delta + row * args.columns + column,
                                         args.columns * int64_t{sizeof(float)}, lanes, delta, QuantFormat::kWeights);
  F growth = {};
  const int64_t blocks = args.columns / QuantFormat::kWeights;
  for (int lane = 0; lane < lanes && args.growth != nullptr; ++lane)
    growth[lane] = args.growth[(row + lane) * blocks + column / QuantFormat::kWeights];
  const I is_changed = (as_signed(any_bits << 1U) != 0) | (growth != 0.0F);
  if (!any(is_changed)) return true;

  uint8_t* data = args.data + row * args.row_bytes + column / QuantFormat::kWeights * QuantFormat::kBytes;
  U words[kPaddedWords<QuantFormat>];
  CodedBlock<QuantFormat> block;
  load_blocks(data, args.row_bytes, lanes, words, block);
  const auto first_block =
      static_cast<uint32_t>((args.first_index + row * args.row_stride + column) / QuantFormat::kWeights);
  const U positions = first_block + lane_numbers() * static_cast<uint32_t>(args.row_stride / QuantFormat::kWeights);
  I can_fit = block.is_finite();
  if (args.growth != nullptr) {
    grow_block(block, growth, Rng(~args.seed, positions));
    can_fit &= block.is_finite();
    block.pack(words);
  }
  // Without the top bit of the exponent, every change is under 2.
  if (any(as_signed(any_bits << 1U) < 0))
    can_fit &= from_bits(as_unsigned(largest_magnitude_bits(delta))) <= kMaxBlockDelta;

  const Rng rng(args.seed, positions);
  if (args.rounding == Rounding::kStochastic) {
    block = rounded_stochastically<QuantFormat>(words, delta, rng);
  } else {
    round_auto(block, words, delta, rng, args.importance == nullptr ? nullptr : args.importance + column,
               args.rounding == Rounding::kAutoUnamplified);
  }
  store_blocks(block, is_changed, data, args.row_bytes, lanes);
  return !any(is_changed & ~(can_fit & block.is_finite()));
}

template <class QuantFormat>
bool encode_blocks(const EncodeArgs& args) {
  static_assert(QuantFormat::kWeights % kPanelColumns == 0);
  ProductInLanes product;
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    if (args.product != nullptr) product.take_rows(*args.product, row, lanes_in_use(args.rows - row));
    for (int64_t column = 0; column < args.columns; column += QuantFormat::kWeights) {
      if (!encode_block_lanes<QuantFormat>(args, product, row, column)) return false;
    }
  }
  return true;
}

// Rows do not matter here, so the lanes take blocks that follow one another.
template <ScaledByExtremes QuantFormat>
bool quantize_blocks(const float* values, uint8_t* data, int64_t count) {
  const int64_t blocks = count / QuantFormat::kWeights;
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const int lanes = lanes_in_use(blocks - first);
    F weights[QuantFormat::kWeights];
    rows_to_lanes(values + first * QuantFormat::kWeights, sizeof(float[QuantFormat::kWeights]), lanes, weights,
                  QuantFormat::kWeights);
    Block<QuantFormat> block;
    quantize_nearest(block, weights);
    const I fits = max(abs(block.scale), abs(block.minimum)) <= F16::kMaxRounded;
    if (any(~(fits & is_finite(from_bits(as_unsigned(largest_magnitude_bits(weights))))))) return false;
    store_blocks(block, fits, data + first * QuantFormat::kBytes, QuantFormat::kBytes, lanes);
  }
  return true;
}

}  // namespace lorabake::LORABAKE_ISA
