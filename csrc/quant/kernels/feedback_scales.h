// Refits a band's f16 scales, and the sub-scales under them, with the quants fixed: coordinate descent on each row's
// E·H·Eᵀ, one block at a time.
#pragma once

#include "quant/kernels/feedback_band.h"
#include "quant/kernels/products.h"

namespace lorabake::LORABAKE_ISA {

// What a format lets move, and the range of its sub-scales, which is empty if it has none.
struct ScaleRules {
  bool has_minimum;
  float least_sub_scale;
  float greatest_sub_scale;
};

// One block of one panel's rows.
class BlockRefit {
 public:
  BlockRefit(const HessianFactors& hessian, const FeedbackBand& band, BlockShape shape, ScaleRules rules,
             int64_t first_row, int64_t first_column)
      : hessian_(hessian),
        band_(band),
        shape_(shape),
        rules_(rules),
        first_row_(first_row),
        first_column_(first_column),
        sub_blocks_(shape.weights / shape.sub_block_weights) {}

  void run() {
    const int64_t size = hessian_.rank * kPanelRows;
    std::memset(band_.scratch, 0, sub_blocks_ * size * sizeof(float));
    for (int64_t sub_block = 0; sub_block < sub_blocks_; ++sub_block) {
      const int64_t column = column_of(sub_block);
      add_product(hessian_.stored_u + column * hessian_.rank, band_.quants + place(first_row_, column, band_.columns),
                  shape_.sub_block_weights, band_.scratch + sub_block * size, kPanelRows, hessian_.rank, kPanelRows);
    }
    for (row_ = first_row_; row_ < first_row_ + kPanelRows; row_ += kLanes) {
      for (int64_t sub_block = 0; sub_block < sub_blocks_ && rules_.greatest_sub_scale > 0; ++sub_block)
        move_sub_scales(sub_block);
      move_scales();
    }
  }

 private:
  // Some sub-blocks' values may grow by x·a + y·b, where a = by_quant · quant and b = constant.
  struct Directions {
    int64_t first;
    int64_t end;
    F by_quant[kMaxSubBlocks];
    F constant[kMaxSubBlocks];
  };

  // Products in H's norm, of the two directions and the error e.
  struct Products {
    F aa = {};
    F ab = {};
    F bb = {};
    F ae = {};
    F be = {};

    LORABAKE_INLINE void add(F a, F b, F error, float weight) {
      aa += weight * a * a;
      ab += weight * a * b;
      bb += weight * b * b;
      ae += weight * a * error;
      be += weight * b * error;
    }
    // By how much the move lowers the error's square.
    LORABAKE_INLINE F gain(F x, F y) const { return x * (2.0F * (ae - y * ab) - x * aa) + y * (2.0F * be - y * bb); }
  };

  int64_t column_of(int64_t sub_block) const { return first_column_ + sub_block * shape_.sub_block_weights; }
  int64_t block_place() const { return place(row_, first_column_ / shape_.weights, band_.columns / shape_.weights); }
  int64_t sub_block_place(int64_t sub_block) const {
    return place(row_, column_of(sub_block) / shape_.sub_block_weights, band_.columns / shape_.sub_block_weights);
  }
  // a·U and b·U, which `measure` leaves for `apply`.
  float* projections() const { return band_.scratch + kMaxSubBlocks * hessian_.rank * kPanelRows; }

  Products measure(const Directions& along) const {
    Products products;
    const int64_t rank = hessian_.rank;
    const float* state = band_.state + place(row_, 0, rank);
    const float* quants_u = band_.scratch + row_ - first_row_;
    const float* summed_u = hessian_.summed_u + first_column_ / shape_.sub_block_weights * rank;
    float* kept = projections();
    for (int64_t k = 0; k < rank; ++k) {
      F a = {};
      F b = {};
      for (int64_t sub_block = along.first; sub_block < along.end; ++sub_block) {
        a += along.by_quant[sub_block] * load<F>(quants_u + (sub_block * rank + k) * kPanelRows);
        b += along.constant[sub_block] * summed_u[sub_block * rank + k];
      }
      store(kept + 2 * k * kLanes, a);
      store(kept + (2 * k + 1) * kLanes, b);
      products.add(a, b, load<F>(state + k * kPanelRows), 1);
    }
    for (int64_t sub_block = along.first; sub_block < along.end; ++sub_block) {
      for (int64_t column = column_of(sub_block); column < column_of(sub_block + 1); ++column) {
        const int64_t at = place(row_, column, band_.columns);
        products.add(along.by_quant[sub_block] * load<F>(band_.quants + at), along.constant[sub_block],
                     load<F>(band_.errors + at), hessian_.diagonal[column]);
      }
    }
    return products;
  }

  void apply(const Directions& along, F x, F y) const {
    if (!any((x != 0.0F) | (y != 0.0F))) return;
    float* state = band_.state + place(row_, 0, hessian_.rank);
    const float* kept = projections();
    for (int64_t k = 0; k < hessian_.rank; ++k, state += kPanelRows, kept += 2 * kLanes)
      store(state, load<F>(state) - x * load<F>(kept) - y * load<F>(kept + kLanes));
    for (int64_t sub_block = along.first; sub_block < along.end; ++sub_block) {
      for (int64_t column = column_of(sub_block); column < column_of(sub_block + 1); ++column) {
        const int64_t at = place(row_, column, band_.columns);
        const F move = x * along.by_quant[sub_block] * load<F>(band_.quants + at) + y * along.constant[sub_block];
        store(band_.errors + at, load<F>(band_.errors + at) - move);
      }
    }
  }

  // Tries the sub-scale and the sub-minimum one up and one down.
  void move_sub_scales(int64_t sub_block) const {
    Directions along;
    along.first = sub_block;
    along.end = sub_block + 1;
    along.by_quant[sub_block] = load<F>(band_.scales + block_place());
    along.constant[sub_block] = -load<F>(band_.minimums + block_place());
    const Products products = measure(along);
    const int64_t at = sub_block_place(sub_block);
    const F sub_scale = load<F>(band_.sub_scales + at);
    const F sub_minimum = load<F>(band_.sub_minimums + at);
    const auto fits = [this](F quant) {
      return (quant >= rules_.least_sub_scale) & (quant <= rules_.greatest_sub_scale);
    };
    F best = {};
    F best_x = {};
    F best_y = {};
    const int reach = rules_.has_minimum ? 1 : 0;
    for (int scale_move = -1; scale_move <= 1; ++scale_move) {
      for (int minimum_move = -reach; minimum_move <= reach; ++minimum_move) {
        const F x = splat(scale_move);
        const F y = splat(minimum_move);
        const F gain = products.gain(x, y);
        const I is_better = (gain > best) & fits(sub_scale + x) & fits(sub_minimum + y);
        best = is_better ? gain : best;
        best_x = is_better ? x : best_x;
        best_y = is_better ? y : best_y;
      }
    }
    store(band_.sub_scales + at, sub_scale + best_x);
    store(band_.sub_minimums + at, sub_minimum + best_y);
    apply(along, best_x, best_y);
  }

  // Least squares on the scale and the minimum, each rounded to f16.
  void move_scales() const {
    Directions along;
    along.first = 0;
    along.end = sub_blocks_;
    for (int64_t sub_block = 0; sub_block < sub_blocks_; ++sub_block) {
      along.by_quant[sub_block] = load<F>(band_.sub_scales + sub_block_place(sub_block));
      along.constant[sub_block] = rules_.has_minimum ? -load<F>(band_.sub_minimums + sub_block_place(sub_block)) : F{};
    }
    const Products products = measure(along);
    const auto storable = [](F value) { return round_scale<Q4_0>(clamp(value, -F16::kMax, F16::kMax), splat(0.5F)); };
    const F scale = load<F>(band_.scales + block_place());
    const F minimum = load<F>(band_.minimums + block_place());
    // The part of a that b cannot stand in for. Where that is next to nothing, the minimum does it all.
    const F slope = divide_or_zero(products.ab, products.bb);
    const F own = products.aa - slope * products.ab;
    const F new_scale = storable(scale + (own > 1e-4F * products.aa ? (products.ae - slope * products.be) / own : F{}));
    const F x = new_scale - scale;
    const F new_minimum = storable(minimum + divide_or_zero(products.be - x * products.ab, products.bb));
    const F y = new_minimum - minimum;
    const I is_better = products.gain(x, y) > 0.0F;
    store(band_.scales + block_place(), is_better ? new_scale : scale);
    store(band_.minimums + block_place(), is_better ? new_minimum : minimum);
    apply(along, is_better ? x : F{}, is_better ? y : F{});
  }

  const HessianFactors& hessian_;
  const FeedbackBand& band_;
  BlockShape shape_;
  ScaleRules rules_;
  int64_t first_row_;
  int64_t first_column_;
  int64_t sub_blocks_;
  int64_t row_ = 0;  // the first of the rows in the lanes
};

inline void sweep_scales(const HessianFactors& hessian, const FeedbackBand& band, BlockShape shape, ScaleRules rules) {
  for (int64_t column = 0; column < band.columns; column += shape.weights) {
    for (int64_t panel = 0; panel < band.panels; ++panel)
      BlockRefit(hessian, band, shape, rules, panel * kPanelRows, column).run();
  }
}

// The band's change D as the inputs see it. It can be added to the targets.
class SeenChange {
 public:
  SeenChange(const HessianFactors& hessian, const FeedbackBand& band, BlockShape shape)
      : hessian_(hessian), band_(band), state_size_(band.panels * kPanelRows * hessian.rank) {
    for (int64_t row = 0; row < band.panels * kPanelRows; row += kPanelRows) {
      for (int64_t column = 0; column < band.columns; column += shape.sub_block_weights) {
        add_product(hessian.stored_u + column * hessian.rank, band.changes + place(row, column, band.columns),
                    shape.sub_block_weights, band.change_state + row * hessian.rank, kPanelRows, hessian.rank,
                    kPanelRows);
      }
    }
    square_ = product_with(band.changes, band.change_state);
  }

  // 1 − `kept`, in H's norm.
  float shortfall() const { return square_ > 0 ? product_with(band_.errors, band_.state) / square_ - added_ : 0; }

  // Makes the targets the first ones plus share · D.
  void add_to_targets(float share) {
    add_scaled(band_.errors, band_.changes, share - added_, band_.panels * kPanelRows * band_.columns);
    add_scaled(band_.state, band_.change_state, share - added_, state_size_);
    added_ = share;
  }

 private:
  // tr(X·H·Dᵀ), given X and X·U.
  float product_with(const float* values, const float* state) const {
    F sum = {};
    for (int64_t row = 0; row < band_.panels * kPanelRows; row += kLanes) {
      for (int64_t column = 0; column < band_.columns; ++column) {
        const int64_t at = place(row, column, band_.columns);
        sum += hessian_.diagonal[column] * load<F>(values + at) * load<F>(band_.changes + at);
      }
    }
    return sum_of_lanes(sum) + dot(state, band_.change_state, state_size_);
  }

  const HessianFactors& hessian_;
  const FeedbackBand& band_;
  int64_t state_size_;
  float square_;
  float added_ = 0;
};

// A least-error fit shrinks the change where the inputs are strong, though each column keeps it. So the targets of the
// later sweeps get more of D: a guess first, and then the secant's estimate of the share that makes up the shortfall.
inline void refit_scales(const HessianFactors& hessian, const FeedbackBand& band, BlockShape shape, ScaleRules rules) {
  constexpr float kMaxShare = 0.25F;
  SeenChange change(hessian, band, shape);
  sweep_scales(hessian, band, shape, rules);
  const float owed = change.shortfall() - band.slack;
  const float guess = owed > 0 ? __builtin_fminf(2 * owed, kMaxShare) : 0;
  change.add_to_targets(guess);
  sweep_scales(hessian, band, shape, rules);
  const float gained = owed - (change.shortfall() - band.slack);
  if (guess > 0 && gained > 0) {
    change.add_to_targets(__builtin_fminf(guess * owed / gained, kMaxShare));
    sweep_scales(hessian, band, shape, rules);
  }
}

}  // namespace lorabake::LORABAKE_ISA
