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

// Each row and panel is rounded as soon as its unit is known, while it is in the cache.
IntegerPiece::IntegerPiece(const Group& group)
    : rows_(group.front()->rows()), columns_(group.front()->columns()), pairs_(pairs_of(group)) {
  constexpr int64_t kRowsAtOnce = 16;
  const IntegerKernels& table = *kernels().integers;
  left_.reserve(rows_.size() * pairs_ + kFactorPadding);
  row_units_.resize(rows_.size());
  for (int64_t row = 0; row < rows_.size(); row += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, rows_.size() - row);
    const auto left_of = [&](const PackedPiece* piece) {
      return piece->product_at(rows_.begin + row, columns_.begin).left;
    };
    float* units = &row_units_[row];
    for (const PackedPiece* piece : group) table.add_row_squares(left_of(piece), count, piece->rank(), units);
    std::transform(units, units + count, units, unit_for);
    left_.resize((row + count) * pairs_ + kFactorPadding);
    for (int64_t first = row * pairs_; const PackedPiece* piece : group) {
      table.round_rows(left_of(piece), count, piece->rank(), units, &left_[first], pairs_);
      first += divide_up(piece->rank(), 2);
    }
  }
  panels_.reserve(divide_up(columns_.size(), kPanelColumns) * pairs_);
  for (int64_t column = columns_.begin; column < columns_.end; column += kPanelColumns) {
    cancellation_point();
    const auto panel_of = [&](const PackedPiece* piece) { return piece->product_at(rows_.begin, column).panels; };
    std::array<float, kPanelColumns> squares{};
    for (const PackedPiece* piece : group) table.add_column_squares(panel_of(piece), piece->rank(), squares.data());
    const float unit = panel_units_.emplace_back(unit_for(std::ranges::max(squares)));
    for (const PackedPiece* piece : group) {
      const size_t first = panels_.size();
      panels_.resize(first + divide_up(piece->rank(), 2));
      table.round_panel(panel_of(piece), piece->rank(), unit, panels_[first].values);
    }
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

IntegerProduct IntegerPiece::product_at(int64_t row, int64_t column) const {
  row -= rows_.begin;
  const int64_t panel = (column - columns_.begin) / kPanelColumns;
  return {&left_[row * pairs_], panels_[panel * pairs_].values, pairs_, &row_units_[row], &panel_units_[panel]};
}

std::optional<IntegerPiece> IntegerPiece::of(const Group& group) {
  if (kernels().integers == nullptr || hooks::forces_f32() || group.front()->is_empty()) return std::nullopt;
  IntegerPiece piece(group);
  return piece.is_accurate(group) ? std::optional(std::move(piece)) : std::nullopt;
}

std::unique_ptr<IntegerTerm> IntegerTerm::of(const std::vector<const PackedPiece*>& pieces) {
  std::map<std::array<int64_t, 4>, Group> groups;
  for (const PackedPiece* piece : pieces) {
    if (piece->is_empty()) continue;
    groups[{piece->rows().begin, piece->rows().end, piece->columns().begin, piece->columns().end}].push_back(piece);
  }
  if (groups.empty()) return nullptr;
  auto term = std::make_unique<IntegerTerm>();
  for (const auto& [place, group] : groups) {
    std::optional<IntegerPiece> piece = IntegerPiece::of(group);
    if (!piece) return nullptr;
    term->pieces_.push_back(std::move(*piece));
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
