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

template <Combine How, class Number>
LORABAKE_INLINE Number combined(const float* old, Number product) {
  if constexpr (How == Combine::kAdd) return load<Number>(old) + product;
  if constexpr (How == Combine::kMultiply) return load<Number>(old) * product;
  return product;
}

// How a kind of product sums, and what its sums stand for.
template <class AnyProduct>
struct Arithmetic {
  using Vector = F;

  LORABAKE_INLINE static F multiply_add(F sums, float left, F right) { return sums + left * right; }
  LORABAKE_INLINE static F values_of(F sums, const AnyProduct& /*product*/, int64_t /*row*/, int64_t /*column*/) {
    return sums;
  }
};

template <class AnyProduct>
LORABAKE_INLINE auto panel_column(const AnyProduct& product, int64_t column) {
  return product.panels + column / kPanelColumns * product.rank * kPanelColumns + column % kPanelColumns;
}

// `columns` counts from `column` to the end of the product.
template <Combine How, int Rows, class AnyProduct>
LORABAKE_INLINE void multiply_register_tile(const AnyProduct& product, int64_t first_row, int64_t column, float* out,
                                            int64_t stride, int64_t columns) {
  using Own = Arithmetic<AnyProduct>;
  using Vector = typename Own::Vector;
  const int64_t rank = product.rank;
  const auto* left = product.left + first_row * rank;
  const auto* right = panel_column(product, column);
  Vector first[Rows] = {};
  Vector second[Rows] = {};
  for (int64_t k = 0; k < rank; ++k, right += kPanelColumns) {
    const auto right_first = load<Vector>(right);
    const auto right_second = load<Vector>(right + kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      first[row] = Own::multiply_add(first[row], left[row * rank + k], right_first);
      second[row] = Own::multiply_add(second[row], left[row * rank + k], right_second);
    }
  }
  out += first_row * stride + column;
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row, out += stride) {
    const F first_values = Own::values_of(first[row], product, first_row + row, column);
    const F second_values = Own::values_of(second[row], product, first_row + row, column + kLanes);
    if (columns >= kRegisterColumns) [[likely]] {
      store(out, combined<How>(out, first_values));
      store(out + kLanes, combined<How>(out + kLanes, second_values));
    } else {
      float values[kRegisterColumns];
      store(values, first_values);
      store(values + kLanes, second_values);
      for (int64_t i = 0; i < columns; ++i) out[i] = combined<How>(out + i, values[i]);
    }
  }
}

// The product is taken by value, or every store might change it.
template <Combine How, class AnyProduct>
void multiply_as(const AnyProduct product, float* out, int64_t stride, int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kRegisterColumns) {
    int64_t row = 0;
    for (; row + kRegisterRows <= rows; row += kRegisterRows)
      multiply_register_tile<How, kRegisterRows>(product, row, column, out, stride, columns - column);
    for (; row < rows; ++row) multiply_register_tile<How, 1>(product, row, column, out, stride, columns - column);
  }
}

template <class AnyProduct>
void multiply(const AnyProduct& product, Combine combine, float* out, int64_t stride, int64_t rows, int64_t columns) {
  if (combine == Combine::kReplace) multiply_as<Combine::kReplace>(product, out, stride, rows, columns);
  if (combine == Combine::kAdd) multiply_as<Combine::kAdd>(product, out, stride, rows, columns);
  if (combine == Combine::kMultiply) multiply_as<Combine::kMultiply>(product, out, stride, rows, columns);
}

inline void add_product(const float* left, const float* panels, int64_t rank, float* out, int64_t stride, int64_t rows,
                        int64_t columns) {
  multiply_as<Combine::kAdd>(Product{left, panels, rank}, out, stride, rows, columns);
}

// Some rows of a product, one to a lane. The sums are those of `multiply`, to the last bit.
//
// A load for each multiply-add would halve the speed. So while summing, a vector holds half of the rows in two columns,
// and each pair of columns that is loaded serves two vectors.
class ProductInLanes {
 public:
  LORABAKE_INLINE void take_rows(const Product& product, int64_t first, int rows) {
    static_assert(sizeof(F) <= kBlockPadding && kMaxFusedRank % kLanes == 0);
    product_ = product;
    U left[kMaxFusedRank];
    rows_to_lanes(product.left + first * product.rank, product.rank * int64_t{sizeof(float)}, rows, left,
                  static_cast<int>((product.rank + kLanes - 1) / kLanes * kLanes));
    for (int64_t k = 0; k < product.rank; ++k) {
      halves_[k][0] = from_bits(interleave<4, 0>(left[k], left[k], kIndices));
      halves_[k][1] = from_bits(interleave<4, 2>(left[k], left[k], kIndices));
    }
  }

  // `count` is a multiple of kPanelColumns. Returns the bits that are set in any value of each row.
  [[gnu::noinline]] U columns(int64_t first, int count, F* __restrict out) const {
    constexpr int kAtOnce = 2 * kRegisterRows;
    U any_bits = {};
    for (int column = 0; column < count; column += kAtOnce) {
      const float* right = panel_column(product_, first + column);
      F sums[kAtOnce] = {};
      for (int64_t k = 0; k < product_.rank; ++k, right += kPanelColumns) {
#pragma GCC unroll 8
        for (int i = 0; i < kAtOnce; i += 2) {
          const F pair = splat_pair(right + i);
          sums[i] += halves_[k][0] * pair;
          sums[i + 1] += halves_[k][1] * pair;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; i += 2) {
        out[column + i] = every_other<0>(sums[i], sums[i + 1], kIndices);
        out[column + i + 1] = every_other<1>(sums[i], sums[i + 1], kIndices);
        any_bits |= bits_of(out[column + i]) | bits_of(out[column + i + 1]);
      }
    }
    return any_bits;
  }

 private:
  static constexpr auto kIndices = std::make_integer_sequence<int, kLanes>();

  F halves_[kMaxFusedRank][2];
  Product product_ = {};
};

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

inline ChangeSums change_sums(const float* change, const float* moved, const float* error, int64_t count) {
  F intended = {};
  F achieved = {};
  F variance = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const F own = load<F>(change + i);
    const F product = own * load<F>(error + i);
    intended += own * own;
    achieved += own * load<F>(moved + i);
    variance += product * product;
  }
  ChangeSums sums = {sum_of_lanes(intended), sum_of_lanes(achieved), sum_of_lanes(variance)};
  for (; i < count; ++i) {
    const float product = change[i] * error[i];
    sums = {sums.intended + change[i] * change[i], sums.achieved + change[i] * moved[i],
            sums.variance + product * product};
  }
  return sums;
}

}  // namespace lorabake::LORABAKE_ISA
