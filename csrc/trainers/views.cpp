#include "trainers/views.h"

#include <cmath>

#include "quant/codec.h"

namespace lorabake::trainers {
namespace {

template <class Number>
Tensor tensor_holding(const std::string& name, const char* type, const std::vector<Number>& values, Shape shape) {
  const auto held = std::make_shared<std::vector<Number>>(values);
  return {name, type_named(type), std::move(shape),
          Source::memory(held->data(), std::ssize(values) * int64_t{sizeof(Number)}, held, name), 0};
}

}  // namespace

Shape strides_of(const Tensor& tensor) {
  if (!tensor.strides().empty()) return tensor.strides();
  Shape strides(tensor.shape().size(), 1);
  for (size_t axis = strides.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * tensor.shape()[axis];
  return strides;
}

Tensor strided(const Tensor& tensor, Shape shape, Shape strides) {
  return {tensor.name(), tensor.type(), std::move(shape), tensor.source(), tensor.offset(), std::move(strides)};
}

Tensor transposed(const Tensor& tensor) {
  Shape shape = tensor.shape();
  Shape strides = strides_of(tensor);
  for (Shape* axes : {&shape, &strides}) std::swap(axes->at(axes->size() - 2), axes->back());
  return strided(tensor, std::move(shape), std::move(strides));
}

bool are_equal(const Tensor& first, const Tensor& second) {
  return &first.type() == &second.type() && first.shape() == second.shape() && same_bytes(first, second);
}

Tensor integer_tensor(const std::vector<int64_t>& values) {
  return tensor_holding("integers", "I32", std::vector<int32_t>(values.begin(), values.end()), {std::ssize(values)});
}

Tensor real_tensor(const std::string& name, const std::vector<double>& values, Shape shape) {
  return tensor_holding(name, "F64", values, std::move(shape));
}

double single_number(const Tensor& tensor) { return tensor.elements() == 1 ? read_values(tensor).front() : NAN; }

}  // namespace lorabake::trainers
