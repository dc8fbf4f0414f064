// The norms of rows of blocks with their change, for DoRA.
#pragma once

#include "quant/kernels/block_codec.h"
#include "quant/kernels/change_in_lanes.h"

namespace lorabake::LORABAKE_ISA {

// Σ (step · quant − offset + change)², over a block of any format that begins at `column`.
[[gnu::noinline]] inline F squares_with_change(const ChangeInLanes& change, int64_t column, const F* steps,
                                               const F* offsets, const F* quants, int sub_blocks,
                                               int sub_block_weights) {
  F sums[4] = {};
  F delta[kPanelColumns];
  for (int sub_block = 0, i = 0; sub_block < sub_blocks; ++sub_block) {
    if (i % kPanelColumns == 0) change.panel(column + i, delta);
    const F* own = delta + i % kPanelColumns;
    for (int n = 0; n < sub_block_weights; n += 4, i += 4) {
      LORABAKE_UNROLL(4)
      for (int k = 0; k < 4; ++k) {
        const F value = steps[sub_block] * quants[i + k] - offsets[sub_block] + own[n + k];
        sums[k] += value * value;
      }
    }
  }
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

template <class QuantFormat>
void row_squares(const EncodeArgs& args, float* squares) {
  constexpr int kSubBlocks = QuantFormat::kSubBlocks;
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    const int rows = lanes_in_use(args.rows - row);
    const ChangeInLanes change(args, row, rows);
    const uint8_t* data = (args.source != nullptr ? args.source : args.data) + row * args.row_bytes;
    F total = {};
    for (int64_t column = 0; column < args.columns; column += QuantFormat::kWeights, data += QuantFormat::kBytes) {
      U words[kPaddedWords<QuantFormat>];
      CodedBlock<QuantFormat> block;
      load_blocks(data, args.row_bytes, rows, words, block);
      F quants[QuantFormat::kWeights];
      block.get_quants(quants);
      F steps[kSubBlocks];
      F offsets[kSubBlocks];
      for (int sub_block = 0; sub_block < kSubBlocks; ++sub_block) {
        steps[sub_block] = block.step(sub_block);
        offsets[sub_block] = block.offset(sub_block);
      }
      total += squares_with_change(change, column, steps, offsets, quants, kSubBlocks, QuantFormat::kSubBlockWeights);
    }
    for (int lane = 0; lane < rows; ++lane) squares[row + lane] = total[lane];
  }
}

}  // namespace lorabake::LORABAKE_ISA
