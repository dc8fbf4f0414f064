#include "merge/statistics.h"

#include <cmath>

namespace lorabake {
namespace {

// Fitting all adapters at once takes the product of every pair. With more than this, each is fitted beside the sum of
// the others, and `overlaps_` holds its product with the whole change.
constexpr size_t kMostFittedTogether = 16;

// Solves a symmetric, positive definite system, whose last columns are right-hand sides, into those columns.
void solve(std::vector<std::vector<double>>& system) {
  for (size_t k = 0; k < system.size(); ++k) {
    const double pivot = system[k][k];
    for (double& value : system[k]) value /= pivot;
    for (size_t i = 0; i < system.size(); ++i) {
      const double factor = i == k ? 0 : system[i][k];
      for (size_t j = 0; j < system[i].size(); ++j) system[i][j] -= factor * system[k][j];
    }
  }
}

}  // namespace

double dot(const float* first, const float* second, int64_t count) { return kernels().dot(first, second, count); }

void Statistics::Sums::add(const ChangeSums& sums) {
  intended += sums.intended;
  achieved += sums.achieved;
  variance += sums.variance;
}

void Statistics::Sums::add(const Sums& other, double factor) {
  intended += factor * other.intended;
  achieved += factor * other.achieved;
  variance += factor * factor * other.variance;
}

Share Statistics::Sums::share() const {
  if (intended == 0) return {};
  return {achieved / intended, std::sqrt(variance) / intended};
}

Statistics::Statistics(size_t adapter_count)
    : adapters_(adapter_count), overlaps_(adapter_count * (adapter_count > kMostFittedTogether ? 1 : adapter_count)) {}

void Statistics::add_tile(const float* weights, const float* delta, const Matrix& by_adapter, float* merged,
                          int64_t count) {
  const ResultSums sums = kernels().result_sums(weights, delta, merged, count);
  const float* moved = merged;
  weight_squares_ += sums.weight_squares;
  error_squares_ += sums.error_squares;
  total_.add(sums.change);

  const int64_t adapters = std::ssize(adapters_);
  if (adapters == 1) adapters_.front() = total_;
  for (int64_t a = 0; a < by_adapter.rows; ++a) {
    adapters_[a].add(kernels().part_sums(by_adapter.row(a), delta, moved, count));
    if (adapters_.size() > kMostFittedTogether) {
      overlaps_[a] += dot(by_adapter.row(a), delta, count);
      continue;
    }
    for (int64_t b = a + 1; b < adapters; ++b)
      overlaps_[a * adapters + b] += dot(by_adapter.row(a), by_adapter.row(b), count);
  }
}

void Statistics::add_unchanged(const Matrix& weights) {
  weight_squares_ += dot(weights.values.data(), weights.values.data(), std::ssize(weights.values));
}

void Statistics::add(const Statistics& other, double factor) {
  weight_squares_ += factor * other.weight_squares_;
  error_squares_ += factor * other.error_squares_;
  total_.add(other.total_, factor);
  for (size_t a = 0; a < adapters_.size(); ++a) adapters_[a].add(other.adapters_[a], factor);
  for (size_t i = 0; i < overlaps_.size(); ++i) overlaps_[i] += factor * other.overlaps_[i];
}

Share Statistics::share() const { return total_.share(); }

std::optional<double> Statistics::noise() const {
  const double ratio = std::sqrt(error_squares_ / weight_squares_);
  return std::isfinite(ratio) ? std::optional(ratio) : std::nullopt;
}

std::vector<Share> Statistics::adapter_shares() const {
  if (adapters_.size() > kMostFittedTogether) {
    std::vector<Share> shares;
    for (size_t a = 0; a < adapters_.size(); ++a) {
      const Sums& own = adapters_[a];
      const double rest = total_.intended - 2 * overlaps_[a] + own.intended;
      Statistics pair(2);
      pair.total_ = total_;
      pair.adapters_[0] = own;
      if (rest > 1e-5 * total_.intended) {  // less is the rounding of the products
        pair.adapters_[1] = {rest, total_.achieved - own.achieved, 0};
        pair.overlaps_[1] = overlaps_[a] - own.intended;
      }
      shares.push_back(pair.adapter_shares().front());
    }
    return shares;
  }
  // Adapters with the same change cannot be told apart. A slight ridge towards the common figure gives it to both.
  constexpr double kRidge = 1e-4;
  const double common = share().kept.value_or(1);
  const size_t count = adapters_.size();
  std::vector<std::vector<double>> system(count, std::vector<double>(2 * count + 1));
  for (size_t a = 0; a < count; ++a) {
    const Sums& own = adapters_[a];
    for (size_t b = 0; b < count; ++b) system[a][b] = overlaps_[std::min(a, b) * count + std::max(a, b)];
    system[a][a] = own.intended == 0 ? 1 : own.intended * (1 + kRidge);
    system[a][count] = own.achieved + own.intended * kRidge * common;
    system[a][count + 1 + a] = 1;
  }
  solve(system);

  std::vector<Share> shares;
  for (size_t a = 0; a < count; ++a) {
    Share& own = shares.emplace_back(adapters_[a].share());
    if (!own.kept || !own.standard_error) continue;
    own.kept = system[a][count];
    // Changes that resemble each other are harder to tell apart. For their Gram matrix G and the system's inverse S,
    // the fit's covariance goes with S G S, which is S less the ridge's part.
    const double* inverse = &system[a][count + 1];
    double variance = inverse[a];
    for (size_t b = 0; b < count; ++b) variance -= kRidge * adapters_[b].intended * inverse[b] * inverse[b];
    *own.standard_error *= std::sqrt(std::max(1.0, variance * adapters_[a].intended));
  }
  return shares;
}

}  // namespace lorabake
