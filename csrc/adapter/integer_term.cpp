// Each row l of the left factor, and the longest column r in each panel of the right one, is scaled to the length
// 2^15 − 1 and rounded. By Cauchy and Schwarz, no sum of products then leaves 32 bits, at any rank.
//
// Rounding adds a variance of 1/12 to each entry, so l · r is off by about ‖l‖ ‖r‖ / (2^15 √6). That is small beside
// l · r unless the two are all but orthogonal, as they are where large terms cancel.

#include "adapter/integer_term.h"

#include <array>
#include <cmath>
#include <map>

#include "base/cancellation.h"
#include "base/hooks.h"

namespace lorabake {
namespace {

constexpr float kLength = 32767;
// The least root mean square of the cosine between l and r. Unrelated factors have 1 / √rank.
constexpr double kMinCosine = 1.0 / 80;
constexpr int64_t kCosineSamples = 256;
// Squares of f32 underflow below the first length. With the second, what they lose is still nothing beside a weight.
constexpr float kMinLength = 1e-15F;
constexpr float kMaxLength = 1e6F;

using Group = IntegerPiece::Group;

// An odd rank ends in zeros.
int64_t pairs_of(const Group& group) {
  int64_t pairs = 0;
  for (const PackedPiece* piece : group) pairs += divide_up(piece->rank(), 2);
  return pairs;
}

float unit_for(float squares) { return std::max(std::sqrt(squares), kMinLength) / kLength; }

}  // namespace

// Finds the units. `round_factors` does the rest.
IntegerPiece::IntegerPiece(const Group& group)
    : rows_(group.front()->rows()),
      columns_(group.front()->columns()),
      pairs_(pairs_of(group)),
      row_units_(rows_.size()),
      panel_units_(divide_up(columns_.size(), kPanelColumns)) {
  const IntegerKernels& table = *kernels().integers;
  for (const PackedPiece* piece : group) {
    const auto [left, panels, rank] = piece->product_at(rows_.begin, columns_.begin);
    table.add_row_squares(left, rows_.size(), rank, row_units_.data());
  }
  std::ranges::transform(row_units_, row_units_.begin(), unit_for);
  for (int64_t column = 0; column < columns_.size(); column += kPanelColumns) {
    std::array<float, kPanelColumns> squares{};
    for (const PackedPiece* piece : group)
      table.add_column_squares(piece->product_at(rows_.begin, columns_.begin + column).panels, piece->rank(),
                               squares.data());
    panel_units_[column / kPanelColumns] = unit_for(std::ranges::max(squares));
  }
}

// Judged by a sample of the product's entries, each counted by the size of its error.
bool IntegerPiece::is_accurate(const Group& group) const {
  const auto is_in_range = [](float unit) { return unit <= kMaxLength / kLength; };
  if (!std::ranges::all_of(row_units_, is_in_range) || !std::ranges::all_of(panel_units_, is_in_range)) return false;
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
    lengths += std::pow(double{kLength} * row_units_[row] * kLength * panel_units_[column / kPanelColumns], 2);
  }
  return entries >= kMinCosine * kMinCosine * lengths;
}

void IntegerPiece::round_factors(const Group& group) {
  const IntegerKernels& table = *kernels().integers;
  left_.resize(rows_.size() * pairs_ + kFactorPadding);
  panels_.resize(divide_up(columns_.size(), kPanelColumns) * pairs_);
  for (int64_t first = 0; const PackedPiece* piece : group) {
    const auto [left, panels, rank] = piece->product_at(rows_.begin, columns_.begin);
    table.round_rows(left, rows_.size(), rank, row_units_.data(), &left_[first], pairs_);
    for (int64_t panel = 0; panel < std::ssize(panel_units_); ++panel) {
      table.round_panel(panels + panel * rank * kPanelColumns, rank, panel_units_[panel],
                        panels_[panel * pairs_ + first].values);
    }
    first += divide_up(rank, 2);
    cancellation_point();
  }
}

IntegerProduct IntegerPiece::product_at(int64_t row, int64_t column) const {
  row -= rows_.begin;
  const int64_t panel = (column - columns_.begin) / kPanelColumns;
  return {&left_[row * pairs_], panels_[panel * pairs_].values, pairs_, &row_units_[row], &panel_units_[panel]};
}

std::unique_ptr<IntegerTerm> IntegerTerm::of(const std::vector<const PackedPiece*>& pieces) {
  if (kernels().integers == nullptr || hooks::forces_f32() || pieces.empty()) return nullptr;
  std::map<std::array<int64_t, 4>, Group> groups;
  for (const PackedPiece* piece : pieces) {
    if (piece->rows().empty() || piece->columns().empty() || piece->rank() == 0) continue;
    groups[{piece->rows().begin, piece->rows().end, piece->columns().begin, piece->columns().end}].push_back(piece);
  }
  auto term = std::make_unique<IntegerTerm>();
  for (const auto& [place, group] : groups) {
    IntegerPiece& piece = term->pieces_.emplace_back(group);
    if (!piece.is_accurate(group)) return nullptr;
    piece.round_factors(group);
  }
  return term;
}

void IntegerTerm::add(const Tile& delta, const float* /*weights*/) const {
  sum_up(pieces_, kernels().integers->multiply, Combine::kAdd, delta);
}

void IntegerTerm::write(const Tile& delta, const float* /*weights*/) const {
  sum_up(pieces_, kernels().integers->multiply, Combine::kReplace, delta);
}

std::optional<IntegerProduct> IntegerTerm::product(const Tile& tile) const {
  std::optional<IntegerProduct> found;
  return find_product(pieces_, tile, found) ? found : std::nullopt;
}

}  // namespace lorabake
