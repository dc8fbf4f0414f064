// Rounds a change into rows of blocks: in fixed point where it can, and lane by lane in f32 where it cannot.
#pragma once

#include "quant/kernels/block_codec.h"
#include "quant/kernels/change_in_lanes.h"
#include "quant/rounding/auto.h"

namespace lorabake::LORABAKE_ISA {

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

}  // namespace lorabake::LORABAKE_ISA
