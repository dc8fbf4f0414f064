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

// Copies some bytes of the rows whose lanes are chosen.
[[gnu::noinline]] inline void copy_lanes(const uint8_t* from, uint8_t* to, int64_t row_bytes, int rows, I chosen,
                                         int bytes) {
  for (int lane = 0; lane < rows; ++lane) {
    if (chosen[lane] != 0) std::memcpy(to + lane * row_bytes, from + lane * row_bytes, bytes);
  }
}

[[gnu::noinline]] inline F gather(const float* from, int64_t stride, int rows) {
  F values = {};
  for (int lane = 0; lane < rows; ++lane) values[lane] = from[lane * stride];
  return values;
}

// Rounds the change into up to kLanes rows of blocks.
template <class QuantFormat>
class BlockEncoder {
 public:
  LORABAKE_INLINE BlockEncoder(const EncodeArgs& args, int64_t row)
      : args_(args),
        row_(row),
        rows_(lanes_in_use(args.rows - row)),
        source_(args.source != nullptr ? args.source : args.data),
        change_(args, row, rows_) {}

  // False if a result does not fit.
  LORABAKE_INLINE bool encode() {
    constexpr int kMostBlocks = Rounder::kMostBlocks;
    const int64_t blocks = args_.columns / QuantFormat::kWeights;
    const bool takes_fixed_point = kIsUniform && args_.rounding != Rounding::kStochastic && args_.importance == nullptr;
    I misfits = {};
    for (int64_t first = 0; first < blocks; first += kMostBlocks) {
      const int count = blocks - first < kMostBlocks ? static_cast<int>(blocks - first) : kMostBlocks;
      Stored stored[kMostBlocks];
      Rounder rounders[kMostBlocks];
      for (int i = 0; i < count; ++i) load(first + i, stored[i], rounders[i].block, rounders[i].rng);
      if constexpr (kIsUniform) {
        if (takes_fixed_point) round_in_fixed_point(first, count, rounders);
      }
      for (int i = 0; i < count; ++i) {
        const I is_left = takes_fixed_point ? rounders[i].is_left() : ~I{};
        if (takes_fixed_point) stored[i].is_changed |= rounders[i].is_changed() & ~is_left;
        if (any(is_left))
          round_in_f32(first + i, is_left, takes_fixed_point ? rounders[i].is_large() : I{}, stored[i],
                       rounders[i].block, rounders[i].rng);
        store(first + i, stored[i].is_changed, rounders[i].block);
        misfits |= stored[i].is_changed & ~(stored[i].can_fit & rounders[i].block.is_finite());
      }
    }
    return !any(misfits);
  }

 private:
  using Rounder = FixedPointRounder<QuantFormat>;
  static constexpr bool kIsUniform = QuantFormat::Quants::kIsUniform;
  static_assert(kChangeColumns == kPanelColumns && QuantFormat::kWeights % kPanelColumns == 0);

  struct Stored {
    U words[kPaddedWords<QuantFormat>];  // before the change, but after any growth
    I is_changed;
    I can_fit;
  };

  LORABAKE_INLINE int64_t offset_of(int64_t index) const {
    return row_ * args_.row_bytes + index * QuantFormat::kBytes;
  }

  LORABAKE_INLINE void load(int64_t index, Stored& stored, CodedBlock<QuantFormat>& block, Rng& rng) const {
    load_blocks(source_ + offset_of(index), args_.row_bytes, rows_, stored.words, block);
    const auto first =
        static_cast<uint32_t>((args_.first_index + row_ * args_.row_stride) / QuantFormat::kWeights + index);
    const U positions = first + lane_numbers() * static_cast<uint32_t>(args_.row_stride / QuantFormat::kWeights);
    rng = Rng(args_.seed, positions);
    stored.is_changed = I{};
    stored.can_fit = block.is_finite();
    if (args_.growth == nullptr) return;
    const int64_t blocks = args_.columns / QuantFormat::kWeights;
    const F growth = gather(args_.growth + row_ * blocks + index, blocks, rows_);
    grow_block(block, growth, Rng(~args_.seed, positions));
    stored.is_changed = growth != 0.0F;
    stored.can_fit &= block.is_finite();
    block.pack(stored.words);
  }

  LORABAKE_INLINE void round_in_fixed_point(int64_t first, int count, Rounder* rounders) const {
    F panel[kPanelColumns];
    const auto panel_at = [&](int column) {
      if (args_.source != nullptr) prefetch_share(offset_of(first), column / kPanelColumns);
      return change_.panel(first * QuantFormat::kWeights + column, panel);
    };
    Rounder::round(rounders, count, panel_at, args_.rounding == Rounding::kAutoUnamplified);
  }

  // Asks for the next blocks of some of the rows: others for each panel, since a processor can wait for only a dozen
  // lines at a time.
  LORABAKE_INLINE void prefetch_share(int64_t offset, int panel) const {
    constexpr int kLine = 64;
    constexpr int kBytes = Rounder::kMostBlocks * QuantFormat::kBytes;
    for (int lane = panel; lane < rows_; lane += Rounder::kMostBlocks * QuantFormat::kWeights / kPanelColumns) {
      LORABAKE_UNROLL(4)
      for (int line = 0; line < kBytes; line += kLine) {
        const int64_t ahead = offset + lane * args_.row_bytes + kBytes + kLine + line;
        __builtin_prefetch(source_ + ahead, 0, 2);
        __builtin_prefetch(args_.data + ahead, 0, 2);
      }
    }
  }

  // Into the chosen lanes, by the rules that take the change whole.
  [[gnu::noinline]] void round_in_f32(int64_t index, I chosen, I is_large, Stored& stored,
                                      CodedBlock<QuantFormat>& block, const Rng& rng) const {
    const int64_t column = index * QuantFormat::kWeights;
    F delta[QuantFormat::kWeights];
    const I largest = change_.panels(column, QuantFormat::kWeights, delta);
    stored.can_fit &= from_bits(as_unsigned(largest)) <= kMaxBlockDelta;
    const I only_grows = chosen & stored.is_changed & (largest == 0);
    if (any(only_grows)) block.blend(only_grows, CodedBlock<QuantFormat>::of(stored.words));
    chosen &= largest != 0;
    stored.is_changed |= chosen;
    if (!any(chosen)) return;
    const bool is_unamplified = args_.rounding == Rounding::kAutoUnamplified;
    if (args_.rounding == Rounding::kStochastic) {
      round_stochastically(block, stored.words, delta, chosen, rng);
    } else if (args_.importance == nullptr) {
      round_by_delta_size(block, stored.words, delta, chosen, is_large, rng, UniformImportance{}, is_unamplified);
    } else {
      const ColumnImportance<QuantFormat::kWeights> importance(args_.importance + column);
      round_by_delta_size(block, stored.words, delta, chosen, is_large, rng, importance, is_unamplified);
    }
  }

  LORABAKE_INLINE void store(int64_t index, I is_changed, const CodedBlock<QuantFormat>& block) const {
    store_blocks(block, is_changed, args_.data + offset_of(index), args_.row_bytes, rows_);
    if (args_.source != nullptr && any(~is_changed))
      copy_lanes(source_ + offset_of(index), args_.data + offset_of(index), args_.row_bytes, rows_, ~is_changed,
                 QuantFormat::kBytes);
  }

  const EncodeArgs& args_;
  int64_t row_;
  int rows_;
  const uint8_t* source_;
  ChangeInLanes change_;
};

template <class QuantFormat>
bool encode_blocks(const EncodeArgs& args) {
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    if (!BlockEncoder<QuantFormat>(args, row).encode()) return false;
  }
  return true;
}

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
