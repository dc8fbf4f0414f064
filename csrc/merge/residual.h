// The error E = M − W − D of a finished tensor M, beside the noise that rounding to the types of M and W would leave.
// `verify` judges these sums.
#pragma once

#include <memory>
#include <vector>

#include "merge/task.h"
#include "merge/tiling.h"

namespace lorabake {

// How far apart a type's neighbouring values lie, near given weights.
class Grid {
 public:
  Grid(const Tensor& tensor, const std::optional<ValueScale>& scale);

  // The same, unless these values of a float type all fit a 16-bit one with fewer digits, in which they were computed.
  Grid narrowed(const std::vector<float>& values) const;
  // The step near each of a tile's magnitudes, which begin with a block. `width` is that of the tile's matrix.
  std::vector<float> steps(const std::vector<float>& magnitudes, const Tile& tile, int64_t width) const;
  // The variance of rounding, in squared steps.
  double variance() const;

 private:
  int64_t block_weights_;
  float relative_step_;  // of the largest magnitude in a block, or of a float's own
  float least_step_;
  std::shared_ptr<const std::vector<float>> layer_steps_;  // a quantized layer's least, for each of its blocks
};

class ResidualMeter {
 public:
  // The sums along one row, until its last tile is in. Those with `next` join it to the row below.
  struct RowSums {
    ResidualSums sums{};
    double target = 0;        // <T, T>, for T = W + D
    double error_target = 0;  // <E, T>
    double target_next = 0;
    double error_next = 0;
    double error_next_variance = 0;
  };

  // What one thread gathers for one band.
  struct Band {
    Range rows;
    std::vector<RowSums> row_sums;
    std::vector<AdapterSums> adapters;
  };

  ResidualMeter(const Task& task, const ModelTensor& stored, const Tiling& tiling, size_t adapter_count);

  Band start_band(Range tile_rows) const;
  // `by_adapter` has a row for each adapter's own part of the change, or none if there is only one adapter.
  void add_tile(Band& band, const Tile& change, const float* weights, const Matrix& by_adapter,
                const float* merged) const;
  // Threads may finish different bands at once.
  void finish_band(Range tile_rows, Band band);
  Residual result() const;

 private:
  Tiling tiling_;
  int64_t width_;
  Grid merged_grid_;
  Grid base_grid_;
  size_t adapter_count_;
  std::vector<ResidualSums> tile_rows_;
  std::vector<Residual> bands_;  // without segments
};

}  // namespace lorabake
