// Each row l of the left factor, and each column r of the right one, is scaled to the length 2^15 − 1 and rounded. By
// Cauchy and Schwarz, no sum of products then leaves 32 bits, at any rank.
//
// Rounding adds a variance of 1/12 to each entry, so l · r is off by about ‖l‖ ‖r‖ / (2^15 √6). That is small beside
// l · r unless the two are all but orthogonal, as they are where large terms cancel.

#include "adapter/integer_term.h"

#include <array>
#include <cmath>
#include <map>

#include "base/cancellation.h"
#include "quant/kernels/integer_product.h"

namespace lorabake {
namespace {

constexpr float kLength = 32767;
// The least root mean square of the cosine between l and r. Unrelated factors have 1 / √rank.
constexpr double kMinCosine = 1.0 / 80;
constexpr int64_t kCosineSamples = 256;
// Squares of f32 underflow below the first length. With the second, what they lose is still nothing beside a weight.
constexpr float kMinLength = 1e-15F;
constexpr float kMaxLength = 1e6F;

using Group = std::vector<const PackedPiece*>;  // at one place

int64_t rank_of(const Group& group) {
  int64_t rank = 0;
  for (const PackedPiece* piece : group) rank += piece->rank();
  return rank;
}

float unit_for(float squares) { return std::max(std::sqrt(squares), kMinLength) / kLength; }

class IntegerPiece {
 public:
  // Finds the units. `round_factors` does the rest.
  explicit IntegerPiece(const Group& group)
      : rows_(group.front()->rows()),
        columns_(group.front()->columns()),
        pairs_(divide_up(rank_of(group), 2)),
        row_units_(rows_.size()),
        column_units_(columns_.aligned(kPanelColumns).size()) {
    for (const PackedPiece* piece : group) {
      const auto [left, panels, rank] = piece->product_at(rows_.begin, columns_.begin);
      for (int64_t row = 0; row < rows_.size(); ++row)
        row_units_[row] += kernels().dot(left + row * rank, left + row * rank, rank);
      const float* right = panels;
      for (int64_t column = 0; column < columns_.size(); column += kPanelColumns) {
        std::array<float, kPanelColumns> squares{};
        for (int64_t k = 0; k < rank; ++k, right += kPanelColumns) {
          for (int64_t i = 0; i < kPanelColumns; ++i) squares[i] += right[i] * right[i];
        }
        kernels().add_scaled(&column_units_[column], squares.data(), 1, kPanelColumns);
      }
    }
    for (std::vector<float>* units : {&row_units_, &column_units_})
      std::ranges::transform(*units, units->begin(), unit_for);
  }

  // Judged by a sample of the product's entries, each counted by the size of its error.
  bool is_accurate(const Group& group) const {
    const auto is_in_range = [](float unit) { return unit <= kMaxLength / kLength; };
    if (!std::ranges::all_of(row_units_, is_in_range) || !std::ranges::all_of(column_units_, is_in_range)) return false;
    double entries = 0;
    double lengths = 0;
    for (int64_t i = 0; i < kCosineSamples; ++i) {
      const int64_t row = i * rows_.size() / kCosineSamples;
      const int64_t column = i * 7919 % columns_.size();
      double entry = 0;
      for (const PackedPiece* piece : group) {
        const auto [left, right, rank] = piece->product_at(rows_.begin + row, columns_.begin + column);
        for (int64_t k = 0; k < rank; ++k) entry += double{left[k]} * right[k * kPanelColumns + column % kPanelColumns];
      }
      entries += entry * entry;
      lengths += std::pow(double{kLength} * row_units_[row] * kLength * column_units_[column], 2);
    }
    return entries >= kMinCosine * kMinCosine * lengths;
  }

  void round_factors(const Group& group, const IntegerKernels& table) {
    std::vector<float> joined(2 * pairs_ * kPanelColumns);  // an odd rank ends in zeros
    left_.resize(rows_.size() * pairs_);
    for (int64_t row = 0; row < rows_.size(); ++row) {
      float* end = joined.data();
      for (const PackedPiece* piece : group)
        end = std::copy_n(piece->product_at(rows_.begin + row, columns_.begin).left, piece->rank(), end);
      table.round_row(joined.data(), row_units_[row], &left_[row * pairs_], pairs_);
    }
    panels_.resize(divide_up(columns_.size(), kPanelColumns) * pairs_);
    for (int64_t column = 0; column < columns_.size(); column += kPanelColumns) {
      cancellation_point();
      float* end = joined.data();
      for (const PackedPiece* piece : group) {
        end = std::copy_n(piece->product_at(rows_.begin, columns_.begin + column).panels, piece->rank() * kPanelColumns,
                          end);
      }
      table.round_panel(joined.data(), &column_units_[column], panels_[column / kPanelColumns * pairs_].values, pairs_);
    }
  }

  Range rows() const { return rows_; }
  Range columns() const { return columns_; }

  IntegerProduct product_at(int64_t row, int64_t column) const {
    row -= rows_.begin;
    column -= columns_.begin;
    return {&left_[row * pairs_], panels_[column / kPanelColumns * pairs_].values, pairs_, &row_units_[row],
            &column_units_[column]};
  }

 private:
  Range rows_;
  Range columns_;
  int64_t pairs_;
  std::vector<float> row_units_;
  std::vector<float> column_units_;
  std::vector<int32_t> left_;
  std::vector<PanelRow<int32_t>> panels_;
};

class IntegerTerm final : public Term {
 public:
  IntegerTerm(std::vector<IntegerPiece> pieces, const IntegerKernels& table)
      : pieces_(std::move(pieces)), table_(table) {}

  void add(const Tile& delta, const float* /*weights*/) const override {
    sum_up(pieces_, table_.multiply, Combine::kAdd, delta);
  }

  void write(const Tile& delta, const float* /*weights*/) const override {
    sum_up(pieces_, table_.multiply, Combine::kReplace, delta);
  }

 private:
  std::vector<IntegerPiece> pieces_;
  const IntegerKernels& table_;
};

}  // namespace

std::unique_ptr<Term> integer_term(const std::vector<const PackedPiece*>& pieces) {
  const IntegerKernels* table = integer_kernels();
  std::map<std::array<int64_t, 4>, Group> groups;
  for (const PackedPiece* piece : pieces) {
    if (piece->rows().empty() || piece->columns().empty() || piece->rank() == 0) continue;
    groups[{piece->rows().begin, piece->rows().end, piece->columns().begin, piece->columns().end}].push_back(piece);
  }
  const auto has_high_rank = [](const auto& entry) { return rank_of(entry.second) > kMaxFusedRank; };
  if (table == nullptr || std::ranges::none_of(groups, has_high_rank)) return nullptr;
  std::vector<IntegerPiece> rounded;
  for (const auto& [place, group] : groups) {
    IntegerPiece& piece = rounded.emplace_back(group);
    if (!piece.is_accurate(group)) return nullptr;
    piece.round_factors(group, *table);
  }
  return std::make_unique<IntegerTerm>(std::move(rounded), *table);
}

}  // namespace lorabake
