// The arithmetic of a delta tile.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/simd/load_store.h"
#include "quant/simd/pairs.h"

namespace lorabake::LORABAKE_ISA {

// The sums of a register tile stay in registers: two vectors a row, in half of the 16 or 32 that there are.
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisterRows = 8;
#else
inline constexpr int kRegisterRows = 4;
#endif
inline constexpr int64_t kRegisterColumns = int64_t{2} * kLanes;

template <class Number>
LORABAKE_INLINE Number combined(Combine combine, const float* old, Number product) {
  if (combine == Combine::kReplace) return product;
  return combine == Combine::kAdd ? load<Number>(old) + product : load<Number>(old) * product;
}

// How a kind of product sums, and what a sum of 1 stands for.
template <class AnyProduct>
struct Arithmetic {
  struct Sum {
    F value = {};

    LORABAKE_INLINE void add(U left, U right) { value += from_bits(left) * from_bits(right); }
    LORABAKE_INLINE F total() const { return value; }
  };

  LORABAKE_INLINE static float row_unit(const AnyProduct& /*product*/, int64_t /*row*/) { return 1; }
  LORABAKE_INLINE static float column_unit(const AnyProduct& /*product*/, int64_t /*column*/) { return 1; }
};

template <>
struct Arithmetic<IntegerProduct> {
  struct Sum : PairDot {
    LORABAKE_INLINE void add(U left, U right) { PairDot::add(as_pair(left), as_pair(right)); }
  };

  LORABAKE_INLINE static float row_unit(const IntegerProduct& product, int64_t row) { return product.row_units[row]; }
  LORABAKE_INLINE static float column_unit(const IntegerProduct& product, int64_t column) {
    return product.panel_units[column / kPanelColumns];
  }
};

template <class AnyProduct>
LORABAKE_INLINE auto panel_column(const AnyProduct& product, int64_t column) {
  return product.panels + column / kPanelColumns * product.rank * kPanelColumns + column % kPanelColumns;
}

// Asks for a row of the panels a little after this one, or its loads would wait for the second-level cache.
template <class Word>
LORABAKE_INLINE void prefetch_panels(const Word* row) {
  constexpr int kRowsAhead = 12;
  __builtin_prefetch(row + kRowsAhead * kPanelColumns);
  __builtin_prefetch(row + kRowsAhead * kPanelColumns + kPanelColumns / 2);
}

template <int Rows, int Vectors, class AnyProduct>
LORABAKE_INLINE void sum_register_tile(const AnyProduct& product, int64_t first_row, int64_t column,
                                       F (&values)[Rows][Vectors]) {
  using Own = Arithmetic<AnyProduct>;
  const int64_t rank = product.rank;
  const auto* left = product.left + first_row * rank;
  const auto* right = panel_column(product, column);
  typename Own::Sum sums[Rows][Vectors];
  for (int64_t k = 0; k < rank; ++k, right += kPanelColumns) {
    if constexpr (Rows == kRegisterRows) prefetch_panels(right);
    U rights[Vectors];
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i)
      rights[i] = load<U>(right + i * kLanes / kPanelColumns * rank * kPanelColumns + i * kLanes % kPanelColumns);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const U own = U{} + load<uint32_t>(left + row * rank + k);
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) sums[row][i].add(own, rights[i]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) {
      const float unit = Own::row_unit(product, first_row + row) * Own::column_unit(product, column + i * kLanes);
      values[row][i] = sums[row][i].total() * unit;
    }
  }
}

// `columns` counts from `column` to the end of the product.
template <int Rows, class AnyProduct>
LORABAKE_INLINE void multiply_register_tile(const AnyProduct& product, Combine combine, int64_t first_row,
                                            int64_t column, float* out, int64_t stride, int64_t columns) {
  F sums[Rows][2];
  sum_register_tile(product, first_row, column, sums);
  out += first_row * stride + column;
  if (columns >= kRegisterColumns) [[likely]] {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row, out += stride) {
      store(out, combined(combine, out, sums[row][0]));
      store(out + kLanes, combined(combine, out + kLanes, sums[row][1]));
    }
    return;
  }
  float values[Rows][kRegisterColumns];
#pragma GCC unroll 16
  for (int i = 0; i < 2 * Rows; ++i) store(&values[i / 2][i % 2 * kLanes], sums[i / 2][i % 2]);
  for (int row = 0; row < Rows; ++row, out += stride) {
    for (int64_t i = 0; i < columns; ++i) out[i] = combined(combine, out + i, values[row][i]);
  }
}

template <class AnyProduct>
[[gnu::noinline]] void multiply(const AnyProduct& given, Combine combine, float* out, int64_t stride, int64_t rows,
                                int64_t columns) {
  const AnyProduct product = given;  // or every store might change it
  for (int64_t column = 0; column < columns; column += kRegisterColumns) {
    int64_t row = 0;
    for (; row + kRegisterRows <= rows; row += kRegisterRows)
      multiply_register_tile<kRegisterRows>(product, combine, row, column, out, stride, columns - column);
    for (; row < rows; ++row) multiply_register_tile<1>(product, combine, row, column, out, stride, columns - column);
  }
}

inline void add_product(const float* left, const float* panels, int64_t rank, float* out, int64_t stride, int64_t rows,
                        int64_t columns) {
  multiply(Product{left, panels, rank}, Combine::kAdd, out, stride, rows, columns);
}

inline void add_scaled(float* __restrict out, const float* __restrict values, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] += factor * values[i];
}

inline void add_multiplied(float* __restrict out, const float* __restrict first, const float* __restrict second,
                           int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] += first[i] * second[i];
}

inline void mix(float* __restrict out, float out_factor, const float* __restrict values, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = out_factor * out[i] + factor * values[i];
}

// Σ term(first[i], second[i])
template <class Term>
LORABAKE_INLINE float sum_over(const float* first, const float* second, int64_t count, Term term) {
  F even = {};
  F odd = {};
  int64_t i = 0;
  for (; i + kRegisterColumns <= count; i += kRegisterColumns) {
    even += term(load<F>(first + i), load<F>(second + i));
    odd += term(load<F>(first + i + kLanes), load<F>(second + i + kLanes));
  }
  if (i + kLanes <= count) {
    even += term(load<F>(first + i), load<F>(second + i));
    i += kLanes;
  }
  float sum = sum_of_lanes(even + odd);
  for (; i < count; ++i) sum += term(first[i], second[i]);
  return sum;
}

inline float dot(const float* first, const float* second, int64_t count) {
  return sum_over(first, second, count, [](auto a, auto b) { return a * b; });
}

inline float squared_norm_of_sum(const float* first, const float* second, int64_t count) {
  return sum_over(first, second, count, [](auto a, auto b) { return (a + b) * (a + b); });
}

template <class Number>
struct RunningChangeSums {
  Number intended = {};
  Number achieved = {};
  Number variance = {};

  LORABAKE_INLINE void add(Number change, Number moved, Number error) {
    intended += change * change;
    achieved += change * moved;
    variance += (change * error) * (change * error);
  }
};

LORABAKE_INLINE ChangeSums total_of(const RunningChangeSums<F>& lanes, const RunningChangeSums<float>& rest) {
  return {sum_of_lanes(lanes.intended) + rest.intended, sum_of_lanes(lanes.achieved) + rest.achieved,
          sum_of_lanes(lanes.variance) + rest.variance};
}

template <class Number>
struct RunningResultSums : RunningChangeSums<Number> {
  Number weight_squares = {};
  Number error_squares = {};

  LORABAKE_INLINE void add(Number weight, Number change, float* merged) {
    const Number moved = load<Number>(merged) - weight;
    store(merged, moved);
    RunningChangeSums<Number>::add(change, moved, moved - change);
    weight_squares += weight * weight;
    error_squares += (moved - change) * (moved - change);
  }
};

inline ResultSums result_sums(const float* weights, const float* change, float* merged, int64_t count) {
  RunningResultSums<F> lanes;
  RunningResultSums<float> rest;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes.add(load<F>(weights + i), load<F>(change + i), merged + i);
  for (; i < count; ++i) rest.add(weights[i], change[i], merged + i);
  return {total_of(lanes, rest), sum_of_lanes(lanes.weight_squares) + rest.weight_squares,
          sum_of_lanes(lanes.error_squares) + rest.error_squares};
}

inline ChangeSums part_sums(const float* part, const float* change, const float* moved, int64_t count) {
  RunningChangeSums<F> lanes;
  RunningChangeSums<float> rest;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    lanes.add(load<F>(part + i), load<F>(moved + i), load<F>(moved + i) - load<F>(change + i));
  for (; i < count; ++i) rest.add(part[i], moved[i], moved[i] - change[i]);
  return total_of(lanes, rest);
}

}  // namespace lorabake::LORABAKE_ISA
