// The second moments of one weight's inputs, laid out for the feedback kernels.
#pragma once

#include <vector>

#include "base/tensor.h"
#include "quant/kernels/feedback.h"

namespace lorabake {

class Hessian {
 public:
  // `table` has a row for each of the weight's `columns`, in the order in which they are rounded: the column's index,
  // d, u and p, as in HessianFactors. Throws if it has another shape, misses a column, or holds what is not finite.
  Hessian(const Tensor& table, int64_t columns, int64_t sub_block_weights);

  HessianFactors factors() const;

 private:
  int64_t rank_;
  std::vector<int32_t> order_;
  std::vector<float> chunk_u_;
  std::vector<float> chunk_p_;
  std::vector<float> chunk_k_;
  std::vector<float> diagonal_;
  std::vector<float> stored_u_;
  std::vector<float> summed_u_;
};

}  // namespace lorabake
