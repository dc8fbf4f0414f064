// Rounds the factors of a product to 16-bit integers.
#pragma once

#include "quant/kernels/products.h"

namespace lorabake::LORABAKE_ISA {

inline void add_row_squares(const float* left, int64_t rows, int64_t rank, float* sums) {
  for (int64_t row = 0; row < rows; ++row, left += rank) sums[row] += dot(left, left, rank);
}

inline void add_column_squares(const float* panel, int64_t rank, float* sums) {
  for (int64_t column = 0; column < kPanelColumns; column += kLanes) {
    F sum = load<F>(sums + column);
    for (int64_t k = 0; k < rank; ++k) {
      const F values = load<F>(panel + k * kPanelColumns + column);
      sum += values * values;
    }
    store(sums + column, sum);
  }
}

inline void round_rows(const float* left, int64_t rows, int64_t rank, const float* units, int32_t* words,
                       int64_t stride) {
  for (int64_t row = 0; row < rows; ++row, left += rank, words += stride) {
    const float inverse = 1 / units[row];
    auto* halves = reinterpret_cast<uint8_t*>(words);
    const int64_t whole = rank / kLanes * kLanes;
    for (int64_t k = 0; k < whole; k += kLanes)
      store_narrowed<uint16_t>(halves + 2 * k, as_unsigned(to_int(nearest(load<F>(left + k) * inverse))));
    for (int64_t k = whole; k < rank; ++k)
      store(halves + 2 * k, static_cast<int16_t>(to_int(nearest(splat(left[k] * inverse)))[0]));
  }
}

inline void round_panel(const float* panel, int64_t rank, float unit, int32_t* words) {
  const float inverse = 1 / unit;
  for (int64_t k = 0; k < rank; k += 2, panel += 2 * kPanelColumns, words += kPanelColumns) {
    for (int64_t i = 0; i < kPanelColumns; i += kLanes) {
      const F second = k + 1 < rank ? load<F>(panel + kPanelColumns + i) : F{};
      store(words + i, nearest_pair(load<F>(panel + i) * inverse, second * inverse));
    }
  }
}

}  // namespace lorabake::LORABAKE_ISA
