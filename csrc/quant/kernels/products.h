// The arithmetic of a delta tile.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/simd/load_store.h"

namespace lorabake::LORABAKE_ISA {

// The sums of a register tile stay in registers: two vectors a row, in half of the 16 or 32 that there are.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisterRows = 8;
#else
inline constexpr int kRegisterRows = 4;
#endif
inline constexpr int64_t kRegisterColumns = int64_t{2} * kLanes;

template <int Rows>
LORABAKE_INLINE void add_register_tile(const float* left, const float* right, int64_t rank, float* out, int64_t stride,
                                       int64_t columns) {
  F first[Rows] = {};
  F second[Rows] = {};
  for (int64_t k = 0; k < rank; ++k, right += kPanelColumns) {
    const F right_first = load<F>(right);
    const F right_second = load<F>(right + kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      first[row] += left[row * rank + k] * right_first;
      second[row] += left[row * rank + k] * right_second;
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row, out += stride) {
    if (columns >= kRegisterColumns) [[likely]] {
      store(out, load<F>(out) + first[row]);
      store(out + kLanes, load<F>(out + kLanes) + second[row]);
    } else {
      float sums[kRegisterColumns];
      store(sums, first[row]);
      store(sums + kLanes, second[row]);
      for (int64_t column = 0; column < columns; ++column) out[column] += sums[column];
    }
  }
}

inline void add_product(const float* left, const float* panels, int64_t rank, float* out, int64_t stride, int64_t rows,
                        int64_t columns) {
  for (int64_t column = 0; column < columns; column += kRegisterColumns) {
    const float* right = panels + column / kPanelColumns * rank * kPanelColumns + column % kPanelColumns;
    int64_t row = 0;
    for (; row + kRegisterRows <= rows; row += kRegisterRows) {
      add_register_tile<kRegisterRows>(left + row * rank, right, rank, out + row * stride + column, stride,
                                       columns - column);
    }
    for (; row < rows; ++row) {
      add_register_tile<1>(left + row * rank, right, rank, out + row * stride + column, stride, columns - column);
    }
  }
}

inline void add_scaled(float* __restrict out, const float* __restrict values, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] += factor * values[i];
}

inline void add_multiplied(float* __restrict out, const float* __restrict first, const float* __restrict second,
                           int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] += first[i] * second[i];
}

inline float dot(const float* first, const float* second, int64_t count) {
  F even = {};
  F odd = {};
  int64_t i = 0;
  for (; i + kRegisterColumns <= count; i += kRegisterColumns) {
    even += load<F>(first + i) * load<F>(second + i);
    odd += load<F>(first + i + kLanes) * load<F>(second + i + kLanes);
  }
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += even[lane] + odd[lane];
  for (; i < count; ++i) sum += first[i] * second[i];
  return sum;
}

}  // namespace lorabake::LORABAKE_ISA
