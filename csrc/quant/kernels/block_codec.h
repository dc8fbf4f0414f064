// Rows of quantized blocks: one block to a lane, taken from kLanes rows at the same columns.
//
// Turned this way, a sum over a block is a plain running sum, a division is shared by kLanes blocks, and what is
// known of a column is one number for all lanes.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/rounding/auto.h"
#include "quant/rounding/block.h"
#include "quant/rounding/stochastic.h"
#include "quant/simd/moves.h"

namespace lorabake::LORABAKE_ISA {

// A block's 32-bit words, up to a whole number of transposed squares.
template <class Grid>
inline constexpr int kPaddedWords = (Grid::kBytes + 4 * kLanes - 1) / (4 * kLanes) * kLanes;

LORABAKE_INLINE int lanes_in_use(int64_t rows_left) {
  return rows_left < kLanes ? static_cast<int>(rows_left) : kLanes;
}

template <class Grid>
LORABAKE_INLINE void load_blocks(const uint8_t* data, int64_t row_bytes, int rows, U* words, Block<Grid>& block) {
  static_assert(sizeof(uint32_t[kPaddedWords<Grid>]) <= Grid::kBytes + kBlockSlack);
  rows_to_lanes(data, row_bytes, rows, words, kPaddedWords<Grid>);
  block.unpack(words);
}

template <class Grid>
LORABAKE_INLINE void store_blocks(const Block<Grid>& block, I chosen, uint8_t* data, int64_t row_bytes, int rows) {
  U words[kPaddedWords<Grid>] = {};
  block.pack(words);
  uint32_t packed[kLanes][kPaddedWords<Grid>];
  lanes_to_rows(words, kPaddedWords<Grid>, packed);
  for (int row = 0; row < rows; ++row) {
    if (chosen[row] != 0) std::memcpy(data + row * row_bytes, packed[row], Grid::kBytes);
  }
}

template <class Grid>
void decode_blocks(const uint8_t* data, int64_t row_bytes, float* values, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int lanes = lanes_in_use(rows - row);
    for (int64_t column = 0; column < columns; column += Grid::kWeights) {
      U words[kPaddedWords<Grid>];
      Block<Grid> block;
      load_blocks(data + row * row_bytes + column / Grid::kWeights * Grid::kBytes, row_bytes, lanes, words, block);
      F weights[Grid::kWeights];
      block.values(weights);
      float decoded[kLanes][Grid::kWeights];
      lanes_to_rows(weights, Grid::kWeights, decoded);
      for (int lane = 0; lane < lanes; ++lane) {
        std::memcpy(values + (row + lane) * columns + column, decoded[lane], sizeof(decoded[lane]));
      }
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

template <class Grid>
bool encode_block_lanes(const EncodeJob& job, int64_t row, int64_t column) {
  const int lanes = lanes_in_use(job.rows - row);
  F delta[Grid::kWeights];
  rows_to_lanes(job.delta + row * job.columns + column, job.columns * int64_t{sizeof(float)}, lanes, delta,
                Grid::kWeights);
  const I largest = largest_magnitude_bits(delta);
  const I is_changed = largest != 0;
  if (!any(is_changed)) return true;

  uint8_t* data = job.data + row * job.row_bytes + column / Grid::kWeights * Grid::kBytes;
  U words[kPaddedWords<Grid>];
  Block<Grid> block;
  load_blocks(data, job.row_bytes, lanes, words, block);
  const I can_fit = block.is_finite() & (from_bits(as_unsigned(largest)) <= kLargestBlockChange);

  const auto first_block = static_cast<uint32_t>((job.first_index + row * job.row_indices + column) / Grid::kWeights);
  const Draws draws(job.seed, first_block + lane_numbers() * static_cast<uint32_t>(job.row_indices / Grid::kWeights));
  if (job.rounding == Rounding::kStochastic) {
    round_stochastically(block, delta, draws);
  } else {
    round_automatically(block, words, delta, draws, job.importance == nullptr ? nullptr : job.importance + column);
  }
  store_blocks(block, is_changed, data, job.row_bytes, lanes);
  return !any(is_changed & ~(can_fit & block.is_finite()));
}

template <class Grid>
bool encode_blocks(const EncodeJob& job) {
  for (int64_t row = 0; row < job.rows; row += kLanes) {
    for (int64_t column = 0; column < job.columns; column += Grid::kWeights) {
      if (!encode_block_lanes<Grid>(job, row, column)) return false;
    }
  }
  return true;
}

}  // namespace lorabake::LORABAKE_ISA
