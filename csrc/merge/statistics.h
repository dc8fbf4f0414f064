// The sums behind `kept` and `noise`, for base W, intended change D and stored result M.
#pragma once

#include <vector>

#include "adapter/matrix.h"
#include "merge/task.h"

namespace lorabake {

class Statistics {
 public:
  explicit Statistics(size_t adapter_count);

  // `by_adapter` has a row for each adapter's own part of D. `merged` is used up.
  void add_tile(const float* weights, const float* delta, const Matrix& by_adapter, float* merged, int64_t count);
  // Rows that stay as they are count towards |W| only.
  void add_unchanged(const Matrix& weights);
  // The other's sums, from a sample of one in `factor`.
  void add(const Statistics& other, double factor = 1);

  Share share() const;
  std::optional<double> noise() const;
  // One least-squares fit of M − W to all the adapters' changes, so that a heavy one cannot stand in for a light one.
  std::vector<Share> adapter_shares() const;

 private:
  struct Sums {
    double intended = 0;  // <D, D>
    double achieved = 0;  // <M − W, D>
    double scatter = 0;   // Σ ((M − W − D) · D)²

    void add_tile(const float* change, const float* moved, const float* error, int64_t count);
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
