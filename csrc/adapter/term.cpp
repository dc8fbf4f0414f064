#include "adapter/term.h"

namespace lorabake {
namespace {

class LowRankTerm final : public Term {
 public:
  explicit LowRankTerm(std::vector<LowRankPiece> pieces) {
    for (LowRankPiece& piece : pieces) pieces_.emplace_back(std::move(piece));
  }

  void add(const Tile& delta, const float* /*weights*/) const override {
    sum_up(pieces_, kernels().multiply, Combine::kAdd, delta);
  }

  void write(const Tile& delta, const float* /*weights*/) const override {
    sum_up(pieces_, kernels().multiply, Combine::kReplace, delta);
  }

  const std::vector<PackedPiece>* pieces() const override { return &pieces_; }

 private:
  std::vector<PackedPiece> pieces_;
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

void Term::write(const Tile& delta, const float* weights) const {
  delta.clear();
  add(delta, weights);
}

void Term::add_written(const Tile& delta, const float* weights) const {
  std::vector<float> own(delta.size());
  write(delta.over(own.data()), weights);
  kernels().add_scaled(delta.values, own.data(), 1, delta.size());
}

std::unique_ptr<Term> low_rank_term(std::vector<LowRankPiece> pieces) {
  return std::make_unique<LowRankTerm>(std::move(pieces));
}

std::unique_ptr<Term> dense_term(Range rows, Range columns, Matrix values) {
  return std::make_unique<DenseTerm>(rows, columns, std::move(values));
}

}  // namespace lorabake
