// A model tensor's weights before any patch, as the matrix that its placements see.
#pragma once

#include <optional>
#include <vector>

#include "adapter/lora_model.h"
#include "adapter/matrix.h"

namespace lorabake {

// The scale tensor of scaled weights, such as fp8's `weight_scale`:
//   real = stored × values[row / block_rows, column / block_columns], where a row is the tensor's last axis.
struct ValueScale {
  std::vector<float> values;
  int64_t block_rows = 1;
  int64_t block_columns = 1;

  bool operator==(const ValueScale&) const = default;

  // Throws unless there is one finite value for each block of the tensor.
  void check(const ModelTensor& stored) const;

  // Cuts some of a tensor's elements into runs that share a value: visit(run, index of the value).
  template <class Visit>
  void for_each_run(Range elements, int64_t row_length, Visit visit) const {
    for (int64_t at = elements.begin; at < elements.end;) {
      const int64_t row = at / row_length;
      const int64_t block = at % row_length / block_columns;
      const int64_t end = std::min(elements.end, row * row_length + std::min((block + 1) * block_columns, row_length));
      visit(Range{at, end}, row / block_rows * divide_up(row_length, block_columns) + block);
      at = end;
    }
  }

  // `values_at` holds the elements of the range. Dividing leaves zero as it is, even by a scale of zero.
  void multiply(Range elements, int64_t row_length, float* values_at) const;
  void divide(Range elements, int64_t row_length, float* values_at) const;
};

// A tensor's base weights. Where it grows, the new ones are zero.
struct Weights {
  const ModelTensor* stored = nullptr;
  Tensor tensor;  // the stored one, or a snapshot of it while it is being overwritten
  std::optional<ValueScale> scale;

  int64_t row_length() const { return stored->shape.empty() ? 1 : stored->shape.back(); }
  // Reads the stored bytes of rows that begin and end with a block.
  void read_bytes(Range rows, uint8_t* out) const;
  // The real values of any rows.
  Matrix values(Range rows) const;
};

}  // namespace lorabake
