// Which rows of tiles a job changes, and which of those its statistics look at.
#pragma once

#include <vector>

#include "merge/statistics.h"
#include "merge/tensor_delta.h"
#include "merge/tiling.h"

namespace lorabake {

class MeasuredRows {
 public:
  enum class Scope : uint8_t {
    kTouched,   // the rows that a patch reaches change, and a sample of them is measured
    kAll,       // every row changes
    kAllWhole,  // and every row is measured
  };

  MeasuredRows(const TensorDelta& delta, const Tiling& tiling, Scope scope, size_t adapter_count);

  bool is_changed(int64_t tile_row) const { return is_changed_[tile_row]; }
  // How many rows of tiles this one stands for in the statistics; 0: none.
  double factor(int64_t tile_row) const { return factors_[tile_row]; }
  // Of the rows that stay as they are.
  const Statistics& unchanged_statistics() const { return unchanged_statistics_; }

 private:
  std::vector<bool> is_changed_;
  std::vector<double> factors_;
  Statistics unchanged_statistics_;
};

}  // namespace lorabake
