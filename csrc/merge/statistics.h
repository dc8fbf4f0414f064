// The sums behind `kept` and `noise`, for base W, intended change D and stored result M.
#pragma once

#include <vector>

#include "adapter/matrix.h"
#include "merge/task.h"

namespace lorabake {

double dot(const float* first, const float* second, int64_t count);

class Statistics {
 public:
  explicit Statistics(size_t adapter_count);

  // Adds one tile's sums, and overwrites `merged`. `by_adapter` has a row for each adapter's own part of D.
  void add_tile(const float* weights, const float* delta, const Matrix& by_adapter, float* merged, int64_t count);
  // Adds rows that stay as they are, which count towards |W| only.
  void add_unchanged(const Matrix& weights);
  // Adds the other's sums, which are from a sample of one in `factor`.
  void add(const Statistics& other, double factor = 1);

  Share share() const;
  std::optional<double> noise() const;
  // Each adapter's share, by one least-squares fit of M − W to all their changes, so that a heavy one cannot stand in
  // for a light one.
  std::vector<Share> adapter_shares() const;

 private:
  struct Sums {
    double intended = 0;  // <D, D>
    double achieved = 0;  // <M − W, D>
    double variance = 0;  // Σ ((M − W − D) · D)²

    void add(const ChangeSums& sums);
    void add(const Sums& other, double factor);
    Share share() const;
  };

  double weight_squares_ = 0;
  double error_squares_ = 0;
  Sums total_;
  std::vector<Sums> adapters_;
  std::vector<double> overlaps_;  // <Da, Db>, for a < b
};

}  // namespace lorabake
