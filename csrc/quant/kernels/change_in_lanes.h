// Some rows of the change that a codec was given, one to a lane, whatever form it came in.
#pragma once

#include "quant/kernels/products.h"

namespace lorabake::LORABAKE_ISA {

class ChangeInLanes {
 public:
  [[gnu::noinline]] ChangeInLanes(const EncodeArgs& args, int64_t first_row, int rows)
      : args_(args), first_row_(first_row), rows_(rows) {
    if (args.product != nullptr) take_rows(*args.product);
    if (args.integer_product != nullptr) take_rows(*args.integer_product);
  }

  // Fills and returns `out` with the kPanelColumns from this column on. A product's sums are those of `multiply`.
  LORABAKE_INLINE const F* panel(int64_t column, F* out) const {
    if (args_.integer_product != nullptr) {
      multiply_panel(*args_.integer_product, column, out);
    } else if (args_.product != nullptr) {
      multiply_panel(*args_.product, column, out);
    } else {
      rows_to_lanes(args_.delta + first_row_ * args_.columns + column, args_.columns * int64_t{sizeof(float)}, rows_,
                    out, sizeof(float[kPanelColumns]));
    }
    return out;
  }

  // The same for whole panels. Returns their `largest_magnitude_bits`.
  [[gnu::noinline]] I panels(int64_t column, int count, F* out) const {
    for (int first = 0; first < count; first += kPanelColumns) panel(column + first, out + first);
    return largest_magnitude_bits(out, count);
  }

 private:
  static constexpr auto kIndices = std::make_integer_sequence<int, kLanes>();

  template <class AnyProduct>
  LORABAKE_INLINE void take_rows(const AnyProduct& product) {
    static_assert(kMaxFusedRank % 4 == 0);
    U left[kMaxFusedRank];
    rows_to_lanes(product.left + first_row_ * product.rank, product.rank * int64_t{sizeof(*product.left)}, rows_, left,
                  (product.rank + 3) / 4 * 16);
    for (int64_t k = 0; k < product.rank; ++k) {
      halves_[k][0] = interleave<0>(left[k], left[k], kIndices);
      halves_[k][1] = interleave<2>(left[k], left[k], kIndices);
    }
    for (int lane = 0; lane < kLanes; ++lane)
      row_units_[lane] = Arithmetic<AnyProduct>::row_unit(product, first_row_ + (lane < rows_ ? lane : rows_ - 1));
  }

  // A load for each multiply-add would halve the speed. So while summing, a vector holds half of the rows in two
  // columns, and each pair of columns that is loaded serves two vectors.
  template <class AnyProduct>
  [[gnu::noinline]] void multiply_panel(const AnyProduct& product, int64_t first, F* __restrict out) const {
    constexpr int kAtOnce = 2 * kRegisterRows;
    const F units = row_units_ * Arithmetic<AnyProduct>::column_unit(product, first);
    const int64_t rank = product.rank;
    const auto* panel = product.panels + first * rank;
    for (int column = 0; column < kPanelColumns; column += kAtOnce) {
      const auto* right = panel + column;
      typename Arithmetic<AnyProduct>::Sum sums[kAtOnce];
      for (int64_t k = 0; k < rank; ++k, right += kPanelColumns) {
        if (column == 0) prefetch_panels(right);
#pragma GCC unroll 8
        for (int i = 0; i < kAtOnce; i += 2) {
          const U pair = splat_two_words(right + i);
          sums[i].add(halves_[k][0], pair);
          sums[i + 1].add(halves_[k][1], pair);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; i += 2) {
        F even = every_other<0>(sums[i].total(), sums[i + 1].total(), kIndices);
        F odd = every_other<1>(sums[i].total(), sums[i + 1].total(), kIndices);
        if constexpr (std::is_same_v<AnyProduct, IntegerProduct>) {
          even *= units;
          odd *= units;
        }
        out[column + i] = even;
        out[column + i + 1] = odd;
      }
    }
  }

  U halves_[kMaxFusedRank][2];
  F row_units_;
  const EncodeArgs& args_;
  int64_t first_row_;
  int rows_;
};

}  // namespace lorabake::LORABAKE_ISA
