// Between a FeedbackBand and the stored blocks. A lane is a row.
#pragma once

#include "quant/kernels/block_codec.h"
#include "quant/kernels/feedback.h"
#include "quant/rounding/delta_split.h"

namespace lorabake::LORABAKE_ISA {

// A format's sizes, as values, so that the loops of the feedback are compiled once for all formats.
struct BlockShape {
  int64_t weights;
  int64_t sub_block_weights;
};

// Where entry `index` of a row lies, in an array of a band that has `count` entries to the row.
LORABAKE_INLINE int64_t place(int64_t row, int64_t index, int64_t count) {
  return (row / kPanelRows * count + index) * kPanelRows + row % kPanelRows;
}

// value = step · quant − offset
struct Grid {
  F step;
  F offset;
};

LORABAKE_INLINE Grid grid_at(const FeedbackBand& band, int64_t block, int64_t sub_block) {
  return {load<F>(band.scales + block) * load<F>(band.sub_scales + sub_block),
          load<F>(band.minimums + block) * load<F>(band.sub_minimums + sub_block)};
}

// Calls visit(a field of the block, its place in the band) for all the block's scales.
template <class QuantFormat, class Visit>
LORABAKE_INLINE void for_each_scale(const FeedbackBand& band, int64_t row, int64_t column, Scales<QuantFormat>& block,
                                    Visit visit) {
  const int64_t own = place(row, column / QuantFormat::kWeights, band.columns / QuantFormat::kWeights);
  visit(block.scale, band.scales + own);
  visit(block.minimum, band.minimums + own);
  int64_t sub = place(row, column / QuantFormat::kSubBlockWeights, band.columns / QuantFormat::kSubBlockWeights);
  for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block, sub += kPanelRows) {
    visit(block.sub_scale[sub_block], band.sub_scales + sub);
    visit(block.sub_minimum[sub_block], band.sub_minimums + sub);
  }
}

// The lanes whose targets the block's scales no longer suit: one is over a step out of range, or the change is large.
template <class QuantFormat>
I outgrows_scales(const Block<QuantFormat>& block, const F* targets, const F* changes) {
  using Quants = typename QuantFormat::Quants;
  I is_outgrown = ~block.is_finite();
  F change_sum = {};
  F step_sum = {};
  for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
    const F step = block.step(sub_block);
    const F first = step * Quants::kMin - block.offset(sub_block);
    const F last = step * Quants::kMax - block.offset(sub_block);
    const F spacing = abs(step) * kQuantSpacing<Quants>;
    const F low = min(first, last) - spacing;
    const F high = max(first, last) + spacing;
    for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i) {
      is_outgrown |= (targets[i] < low) | (targets[i] > high);
      change_sum += abs(changes[i]);
      step_sum += spacing;
    }
  }
  return is_outgrown | (change_sum > kLargeDeltaSteps * step_sum);
}

// Into an array of a band, with zeros past its last row.
[[gnu::noinline]] inline void put_columns(const F* values, int count, I is_row, float* to) {
  for (int i = 0; i < count; ++i) store(to + i * kPanelRows, is_row ? values[i] : F{});
}

template <class QuantFormat>
void unpack_rows(const FeedbackRows& rows, const FeedbackBand& band) {
  constexpr int kWeights = QuantFormat::kWeights;
  const int64_t float_bytes = band.columns * int64_t{sizeof(float)};
  for (int64_t row = 0; row < rows.count; row += kLanes) {
    const int lanes = lanes_in_use(rows.count - row);
    const I is_row = as_signed(lane_numbers()) < lanes;
    const auto put_lanes = [is_row](F value, float* to) { store(to, is_row ? value : F{}); };
    for (int64_t column = 0; column < band.columns; column += kWeights) {
      F targets[kWeights];
      F changes[kWeights];
      rows_to_lanes(rows.targets + row * band.columns + column, float_bytes, lanes, targets, sizeof(float[kWeights]));
      rows_to_lanes(rows.changes + row * band.columns + column, float_bytes, lanes, changes, sizeof(float[kWeights]));
      const int64_t first = place(rows.first + row, column, band.columns);
      put_columns(targets, kWeights, is_row, band.errors + first);
      put_columns(changes, kWeights, is_row, band.changes + first);

      const int64_t byte = row * rows.row_bytes + column / kWeights * QuantFormat::kBytes;
      U words[kPaddedWords<QuantFormat>];
      CodedBlock<QuantFormat> block;
      load_blocks(rows.plain_blocks + byte, rows.row_bytes, lanes, words, block);
      if (rows.old_blocks != nullptr) {
        Block<QuantFormat> old;
        load_blocks(rows.old_blocks + byte, rows.row_bytes, lanes, words, old);
        block.blend_scales(~outgrows_scales(old, targets, changes), old);
      }
      for_each_scale(band, rows.first + row, column, block, put_lanes);
    }
  }
}

template <class QuantFormat>
void pack_rows(const FeedbackBand& band, int64_t first, int64_t count, const uint8_t* is_chosen, uint8_t* data,
               int64_t row_bytes) {
  for (int64_t row = 0; row < count; row += kLanes) {
    const int lanes = lanes_in_use(count - row);
    I chosen = {};
    for (int lane = 0; lane < lanes; ++lane) chosen[lane] = is_chosen[row + lane];
    for (int64_t column = 0; column < band.columns; column += QuantFormat::kWeights) {
      Block<QuantFormat> block;
      for_each_scale(band, first + row, column, block, [](F& field, const float* from) { field = load<F>(from); });
      const float* quants = band.quants + place(first + row, column, band.columns);
      for (int i = 0; i < QuantFormat::kWeights; ++i) block.quant[i] = load<F>(quants + i * kPanelRows);
      store_blocks(block, chosen, data + row * row_bytes + column / QuantFormat::kWeights * QuantFormat::kBytes,
                   row_bytes, lanes);
    }
  }
}

}  // namespace lorabake::LORABAKE_ISA
