#include "merge/weights.h"

#include <cmath>
#include <cstring>

#include "quant/codec.h"

namespace lorabake {
namespace {

// Calls read(elements of the input, their offset in the result) for what the input has of these rows.
template <class Read>
void for_each_input_run(const ModelTensor& stored, Range rows, Read read) {
  const Range present = rows.intersect({0, stored.tensor.elements() / stored.input_width});
  if (present.empty()) return;
  if (stored.input_width == stored.width) {
    read(present.scaled(stored.width), 0);
    return;
  }
  for (int64_t row = present.begin; row < present.end; ++row) {
    read(Range{row, row + 1}.scaled(stored.input_width), (row - rows.begin) * stored.width);
  }
}

}  // namespace

void ValueScale::check(const ModelTensor& stored) const {
  const Tensor& tensor = stored.tensor;
  const int64_t length = tensor.shape().empty() ? 1 : tensor.shape().back();
  if (stored.shape != tensor.shape())
    throw Error(code::kUnsupported, tensor.name(), " has a scale tensor, and so cannot grow");
  if (length < 1 || block_rows < 1 || block_columns < 1 ||
      std::ssize(values) != divide_up(tensor.elements() / length, block_rows) * divide_up(length, block_columns)) {
    throw Error(code::kShapeMismatch, "the ", values.size(), " scales of ", tensor.name(), " do not fit its shape ",
                shape_text(tensor.shape()));
  }
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw Error(code::kNotFinite, "a scale of ", tensor.name(), " is NaN or infinite; the model is damaged");
  }
}

void ValueScale::multiply(Range elements, int64_t row_length, float* values_at) const {
  for_each_run(elements, row_length, [&](Range run, int64_t index) {
    float* first = values_at + (run.begin - elements.begin);
    std::for_each(first, first + run.size(), [factor = values[index]](float& value) { value *= factor; });
  });
}

void ValueScale::divide(Range elements, int64_t row_length, float* values_at) const {
  for_each_run(elements, row_length, [&](Range run, int64_t index) {
    float* first = values_at + (run.begin - elements.begin);
    std::for_each(first, first + run.size(),
                  [divisor = values[index]](float& value) { value /= value == 0 ? 1 : divisor; });
  });
}

void Weights::read_bytes(Range rows, uint8_t* out) const {
  const Type& type = tensor.type();
  // Zero bytes are zero weights in every type.
  if (stored->shape != tensor.shape()) std::memset(out, 0, type.bytes(rows.size() * stored->width));
  for_each_input_run(*stored, rows,
                     [&](Range elements, int64_t offset) { tensor.read_bytes(elements, out + type.bytes(offset)); });
}

Matrix Weights::values(Range rows) const {
  const Type& type = tensor.type();
  Matrix result(rows.size(), stored->width);
  if (const Codec* codec = find_codec(type); codec != nullptr && stored->width % type.block_weights == 0) {
    std::vector<uint8_t> data(type.bytes(std::ssize(result.values)));
    read_bytes(rows, data.data());
    codec->decode(data.data(), type.bytes(stored->width), result.values.data(), result.rows, result.columns);
  } else {
    for_each_input_run(*stored, rows, [&](Range elements, int64_t offset) {
      read_values(tensor, elements, result.values.data() + offset);
    });
  }
  if (scale) scale->multiply(rows.scaled(stored->width), row_length(), result.values.data());
  return result;
}

}  // namespace lorabake
