// Other views of an adapter's tensors, and small tensors that stand for a config's numbers.
#pragma once

#include "base/tensor.h"

namespace lorabake::trainers {

Shape strides_of(const Tensor& tensor);
Tensor strided(const Tensor& tensor, Shape shape, Shape strides);
// With the last two axes exchanged.
Tensor transposed(const Tensor& tensor);
bool are_equal(const Tensor& first, const Tensor& second);

Tensor integer_tensor(const std::vector<int64_t>& values);
Tensor real_tensor(const std::string& name, const std::vector<double>& values, Shape shape);
// NaN unless it holds one.
double single_number(const Tensor& tensor);

}  // namespace lorabake::trainers
