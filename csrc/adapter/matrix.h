#pragma once

#include <cstdint>
#include <vector>

#include "base/range.h"

namespace lorabake {

// Row-major f32.
struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<float> values;

  Matrix() = default;
  // Of zeros.
  Matrix(int64_t row_count, int64_t column_count);

  static Matrix identity(int64_t size);
  // Without its values, which `append` must add. A large one is then passed over once, and not cleared first.
  static Matrix with_room(int64_t row_count, int64_t column_count);

  // Returns the new values, which are zeros.
  float* append(int64_t count);

  float* row(int64_t index) { return values.data() + index * columns; }
  const float* row(int64_t index) const { return values.data() + index * columns; }

  Matrix slice(Range wanted_rows) const;
  Matrix transposed() const;
  // Adds `factor` times a matrix of the same size.
  void add(const Matrix& other, float factor);
};

// left · right, for factors, which are small. Deltas come from terms and graphs.
Matrix multiply(const Matrix& left, const Matrix& right);

}  // namespace lorabake
