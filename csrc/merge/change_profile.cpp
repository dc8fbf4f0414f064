#include "merge/change_profile.h"

#include <array>
#include <cmath>
#include <numeric>

#include "adapter/packed_piece.h"
#include "base/hash.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

// Gaussian factors of rank 1 have a spread of 1/3, and those of higher ranks more.
constexpr double kMinSpread = 1.0 / 8;
constexpr double kMinPicksPerAdapter = 4;
constexpr int64_t kProjectedRows = 64;

// (Σx)² / (n Σx²): 1 if all are equal, 1/n if one holds everything, and NaN for zeros.
template <class Number>
double spread(const std::vector<Number>& values) {
  double sum = 0;
  double squares = 0;
  for (const double value : values) {
    sum += value;
    squares += value * value;
  }
  return sum * sum / (squares * static_cast<double>(values.size()));
}

// With a mean of 0 and a mean square near 1. Their sizes differ, so that equal columns cannot cancel.
std::vector<float> random_multipliers(int64_t count) {
  std::vector<float> values(count);
  Hash hash;
  for (float& value : values) {
    hash.add(1);
    const auto bits = static_cast<uint32_t>(hash.value() >> 47U);
    value = (static_cast<float>(bits & 1U) * 2 - 1) * (0.5F + static_cast<float>(bits) * 0x1p-17F);
  }
  return values;
}

// Each run's part of the total, or nothing if the total is zero or not finite.
std::vector<double> parts_of(const std::vector<double>& rows, const std::vector<Range>& runs) {
  std::vector<double> parts;
  parts.reserve(runs.size());
  for (const Range run : runs) parts.push_back(std::accumulate(rows.begin() + run.begin, rows.begin() + run.end, 0.0));
  const double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  if (!std::isnormal(total)) return {};
  for (double& part : parts) part /= total;
  return parts;
}

// Systematic sampling: a run is taken whenever the running sum of the chances passes a whole number.
std::vector<Picks::Pick> pick_by_chance(const std::vector<double>& chances) {
  std::vector<Picks::Pick> picks;
  double owed = 0.5;
  for (size_t run = 0; run < chances.size(); ++run) {
    if (chances[run] >= 1) {
      picks.push_back({run, 1});
      continue;
    }
    owed += chances[run];
    if (owed < 1) continue;
    owed -= 1;
    picks.push_back({run, 1 / chances[run]});
  }
  return picks;
}

}  // namespace

bool is_spread_out(const std::vector<double>& squares) { return spread(squares) >= kMinSpread; }

Picks Picks::alike(const std::vector<size_t>& chosen, size_t run_count) {
  Picks result;
  for (const size_t run : chosen)
    result.picks.push_back({run, static_cast<double>(run_count) / static_cast<double>(chosen.size())});
  return result;
}

ChangeProfile::Sums& ChangeProfile::sums(size_t adapter) {
  Sums& own = adapters_[adapter];
  own.rows.resize(rows_);
  own.columns.resize(width_);
  return own;
}

void ChangeProfile::add(size_t adapter, const LowRankPiece& piece) {
  const Kernels& kernel = kernels();
  Sums& own = sums(adapter);
  const int64_t rank = piece.down.rows;
  const int64_t width = piece.columns.size();
  if (rank == 0 || width <= 0) return;
  const std::vector<float> multipliers = random_multipliers(width);
  std::vector<PanelRow<float>> folded(rank);
  for (int64_t k = 0; k < rank; ++k) {
    const float* down = piece.down.row(k);
    kernel.add_multiplied(&own.columns[piece.columns.begin], down, down, width);
    for (int64_t start = 0; start < width; start += kPanelColumns)
      kernel.add_multiplied(folded[k].values, down + start, &multipliers[start],
                            std::min(kPanelColumns, width - start));
  }
  for (int64_t first = 0; first < piece.rows.size(); first += kProjectedRows) {
    const int64_t count = std::min(kProjectedRows, piece.rows.size() - first);
    alignas(64) std::array<float, kProjectedRows * kPanelColumns> projected;
    kernel.multiply({piece.up.row(first), folded.front().values, rank}, Combine::kReplace, projected.data(),
                    kPanelColumns, count, kPanelColumns);
    for (int64_t row = 0; row < count; ++row) {
      const float* values = projected.data() + row * kPanelColumns;
      own.rows[piece.rows.begin + first + row] += kernel.dot(values, values, kPanelColumns);
    }
  }
}

void ChangeProfile::add(size_t adapter, const Tile& change) {
  Sums& own = sums(adapter);
  for (int64_t row = change.rows.begin; row < change.rows.end; ++row) {
    const float* values = change.at(row, 0);
    own.rows[row] += kernels().dot(values, values, width_);
    kernels().add_multiplied(own.columns.data(), values, values, width_);
  }
}

Picks ChangeProfile::pick(const std::vector<Range>& runs, const std::vector<size_t>& evenly_spaced,
                          double most_growth) const {
  Picks result = Picks::alike(evenly_spaced, runs.size());
  const auto count = static_cast<double>(evenly_spaced.size());
  const double count_for_each = std::max(count / static_cast<double>(adapters_.size()), kMinPicksPerAdapter);
  std::vector<double> chances(runs.size(), count / static_cast<double>(runs.size()));
  bool is_fair = true;
  for (const auto& [adapter, own] : adapters_) {
    const std::vector<double> parts = parts_of(own.rows, runs);
    if (parts.empty()) continue;
    double seen = 0;
    for (const auto [run, factor] : result.picks) seen += factor * parts[run];
    const double column_spread = spread(own.columns);
    const double growth = column_spread < kMinSpread ? std::min(1 / column_spread, most_growth) : 1;
    result.is_even = result.is_even && is_spread_out(parts);
    is_fair = is_fair && seen > 0.5 && seen < 2 && growth == 1;
    for (size_t run = 0; run < runs.size(); ++run) chances[run] += growth * count_for_each * parts[run];
    chances[std::ranges::max_element(parts) - parts.begin()] += 1;
  }
  if (!is_fair || !result.is_even) result.picks = pick_by_chance(chances);
  return result;
}

}  // namespace lorabake
