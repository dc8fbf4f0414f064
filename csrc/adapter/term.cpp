#include "adapter/term.h"

#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

class LowRankTerm final : public Term {
 public:
  explicit LowRankTerm(std::vector<LowRankPiece> pieces) {
    for (LowRankPiece& piece : pieces) {
      const Range columns = {piece.columns.aligned(kPanelColumns).begin, piece.columns.end};
      pieces_.push_back(
          {piece.rows, columns, std::move(piece.up), pack(piece.down, piece.columns.begin - columns.begin)});
    }
  }

  void add(const Tile& delta, const float* /*weights*/) const override {
    for (const Packed& piece : pieces_) {
      const Range rows = piece.rows.intersect(delta.rows);
      const Range columns = piece.columns.intersect(delta.columns);
      if (rows.empty() || columns.empty()) continue;
      const int64_t rank = piece.up.columns;
      kernels().add_product(piece.up.row(rows.begin - piece.rows.begin),
                            piece.panels[(columns.begin - piece.columns.begin) / kPanelColumns * rank].values, rank,
                            delta.at(rows.begin, columns.begin), delta.columns.size(), rows.size(), columns.size());
    }
  }

 private:
  // Aligned, so that no vector load crosses a cache line.
  struct alignas(64) PanelRow {
    float values[kPanelColumns];
  };

  struct Packed {
    Range rows;
    Range columns;  // from the start of a panel
    Matrix up;
    std::vector<PanelRow> panels;
  };

  static std::vector<PanelRow> pack(const Matrix& down, int64_t leading_zeros) {
    const Range columns = {leading_zeros, leading_zeros + down.columns};
    std::vector<PanelRow> panels(divide_up(columns.end, kPanelColumns) * down.rows);
    for (int64_t start = 0; start < columns.end; start += kPanelColumns) {
      const Range part = columns.intersect({start, start + kPanelColumns});
      for (int64_t k = 0; k < down.rows; ++k) {
        std::copy_n(down.row(k) + (part.begin - leading_zeros), part.size(),
                    panels[start / kPanelColumns * down.rows + k].values + (part.begin - start));
      }
    }
    return panels;
  }

  std::vector<Packed> pieces_;
};

class HadamardTerm final : public Term {
 public:
  HadamardTerm(std::unique_ptr<Term> first, std::unique_ptr<Term> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  void add(const Tile& delta, const float* /*weights*/) const override {
    Matrix both(2, delta.size());
    first_->add(delta.over(both.row(0)), nullptr);
    second_->add(delta.over(both.row(1)), nullptr);
    kernels().add_multiplied(delta.values, both.row(0), both.row(1), delta.size());
  }

 private:
  std::unique_ptr<Term> first_;
  std::unique_ptr<Term> second_;
};

class DenseTerm final : public Term {
 public:
  DenseTerm(Range rows, Range columns, Matrix values) : rows_(rows), columns_(columns), values_(std::move(values)) {}

  void add(const Tile& delta, const float* /*weights*/) const override {
    const Range rows = rows_.intersect(delta.rows);
    const Range columns = columns_.intersect(delta.columns);
    for (int64_t row = rows.begin; row < rows.end && !columns.empty(); ++row) {
      kernels().add_scaled(delta.at(row, columns.begin),
                           values_.row(row - rows_.begin) + (columns.begin - columns_.begin), 1, columns.size());
    }
  }

 private:
  Range rows_;
  Range columns_;
  Matrix values_;
};

}  // namespace

std::unique_ptr<Term> low_rank_term(std::vector<LowRankPiece> pieces) {
  return std::make_unique<LowRankTerm>(std::move(pieces));
}

std::unique_ptr<Term> hadamard_term(std::unique_ptr<Term> first, std::unique_ptr<Term> second) {
  return std::make_unique<HadamardTerm>(std::move(first), std::move(second));
}

std::unique_ptr<Term> dense_term(Range rows, Range columns, Matrix values) {
  return std::make_unique<DenseTerm>(rows, columns, std::move(values));
}

}  // namespace lorabake
