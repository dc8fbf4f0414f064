// Rows of floats: one weight to a lane.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/kernels/products.h"
#include "quant/rounding/float_formats.h"
#include "quant/rounding/rng.h"
#include "quant/simd/load_store.h"

namespace lorabake::LORABAKE_ISA {

template <class Format>
void decode_floats(const uint8_t* data, int64_t row_bytes, float* values, int64_t rows, int64_t columns) {
  using Word = typename Format::Word;
  for (int64_t row = 0; row < rows; ++row, data += row_bytes, values += columns) {
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      store(values + column, Format::value_of(load_widened<Word>(data + column * sizeof(Word))));
    }
    if (column == columns) continue;
    Word rest[kLanes] = {};
    std::memcpy(rest, data + column * sizeof(Word), (columns - column) * sizeof(Word));
    const F last = Format::value_of(load_widened<Word>(rest));
    std::memcpy(values + column, &last, (columns - column) * sizeof(float));
  }
}

// The others are too rare, or come with a scale, to be worth the code.
template <class Format>
inline constexpr bool kTakesProducts = sizeof(typename Format::Word) == 2;

// Rounds changes into weights, and notes whether all fit.
template <class Format, bool Stochastic>
class FloatEncoder {
 public:
  LORABAKE_INLINE explicit FloatEncoder(const EncodeArgs& args)
      : args_(args), source_(args.source != nullptr ? args.source : args.data) {}

  LORABAKE_INLINE bool all_fit() const { return !any(~(from_bits(as_unsigned(largest_)) <= Format::kMaxRounded)); }

  LORABAKE_INLINE void add(const float* delta) {
    for (int64_t row = 0; row < args_.rows; ++row) add_run(delta + row * args_.columns, row, 0, args_.columns);
  }

  // A register tile at a time, so that the weights arrive from memory while the multipliers work.
  LORABAKE_INLINE void add(const Product product) {
    const int64_t whole_rows = args_.rows / kRows * kRows;
    const int64_t whole_columns = args_.columns / kColumns * kColumns;
    for (int64_t column = 0; column < whole_columns; column += kColumns) {
      for (int64_t row = 0; row < whole_rows; row += kRows) add_register_tile(product, row, column);
    }
    for (int64_t row = 0; row < args_.rows; ++row) {
      for (int64_t column = row < whole_rows ? whole_columns : 0; column < args_.columns; column += kRegisterColumns) {
        F delta[1][2];
        sum_register_tile(product, row, column, delta);
        const int64_t rest = args_.columns - column;
        add_run(reinterpret_cast<const float*>(delta), row, column, rest < kRegisterColumns ? rest : kRegisterColumns);
      }
    }
  }

 private:
  using Word = typename Format::Word;
  static constexpr int kVectors = 4;
  static constexpr int kRows = 2 * kRegisterRows / kVectors;
  static constexpr int kColumns = kVectors * kLanes;

  LORABAKE_INLINE int64_t offset_of(int64_t row, int64_t column) const {
    return row * args_.row_bytes + column * int64_t{sizeof(Word)};
  }

  // All weights are loaded first. Rows are often a multiple of 4 KiB apart, and then a load would wait for each store.
  LORABAKE_INLINE void add_register_tile(const Product& product, int64_t first_row, int64_t column) {
    const int64_t first = offset_of(first_row, column);
    const auto offset_at = [&](int i) { return first + offset_of(i / kVectors, i % kVectors * kLanes); };
    F delta[kRows][kVectors];
    sum_register_tile(product, first_row, column, delta);
    U results[kRows * kVectors];
    const auto round_row = [&](int row) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        const U old = load_widened<Word>(source_ + offset_at(row * kVectors + i));
        results[row * kVectors + i] = rounded(old, delta[row][i], first_row + row, column + i * kLanes);
      }
    };
    if constexpr (Stochastic) {  // too long to unroll
      for (int row = 0; row < kRows; ++row) round_row(row);
    } else {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) round_row(row);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) store_narrowed<Word>(args_.data + offset_at(i), results[i]);
  }

  LORABAKE_INLINE void add_run(const float* delta, int64_t row, int64_t column, int64_t count) {
    int64_t offset = offset_of(row, column);
    for (; count >= kLanes; count -= kLanes, column += kLanes, delta += kLanes, offset += kLanes * sizeof(Word))
      store_narrowed<Word>(args_.data + offset,
                           rounded(load_widened<Word>(source_ + offset), load<F>(delta), row, column));
    if (count > 0) {
      Word rest[kLanes] = {};
      F rest_delta = {};
      std::memcpy(rest, source_ + offset, count * sizeof(Word));
      std::memcpy(&rest_delta, delta, count * sizeof(float));
      store_narrowed<Word>(rest, rounded(load_widened<Word>(rest), rest_delta, row, column));
      std::memcpy(args_.data + offset, rest, count * sizeof(Word));
    }
  }

  LORABAKE_INLINE U rounded(U old, F change, int64_t row, int64_t column) {
    const F weight = Format::value_of(old);
    F sum = weight + change;
    if constexpr (Stochastic) {
      const int64_t index = args_.first_index + row * args_.row_stride + column;
      sum = Format::add_stochastically(weight, change,
                                       Rng(args_.seed, lane_numbers() + static_cast<uint32_t>(index)).first());
    }
    const I is_changed = change != 0.0F;
    const I bits = as_signed(bits_of(abs(sum)));
    largest_ = is_changed ? (bits > largest_ ? bits : largest_) : largest_;
    return is_changed ? Format::nearest_bits(sum) : old;
  }

  I largest_ = {};  // the bits of a result's magnitude, which order NaN above infinity
  EncodeArgs args_;
  const uint8_t* source_;
};

template <class Format, bool Stochastic>
bool encode_float_rows(const EncodeArgs& args) {
  FloatEncoder<Format, Stochastic> encoder(args);
  if constexpr (kTakesProducts<Format>) {
    if (args.product != nullptr) encoder.add(*args.product);
  }
  if (args.product == nullptr) encoder.add(args.delta);
  return encoder.all_fit();
}

template <class Format>
bool encode_floats(const EncodeArgs& args) {
  return args.rounding == Rounding::kStochastic ? encode_float_rows<Format, true>(args)
                                                : encode_float_rows<Format, false>(args);
}

}  // namespace lorabake::LORABAKE_ISA
