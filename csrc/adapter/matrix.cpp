#include "adapter/matrix.h"

#include "base/cancellation.h"
#include "quant/kernels/kernels.h"

namespace lorabake {

// In steps, since touching a gigabyte of fresh pages takes over a second.
Matrix::Matrix(int64_t row_count, int64_t column_count) : rows(row_count), columns(column_count) {
  constexpr int64_t kStep = 1 << 22;
  values.reserve(rows * columns);
  for (int64_t size = kStep; size < rows * columns; size += kStep) {
    values.resize(size);
    cancellation_point();
  }
  values.resize(rows * columns);
}

Matrix Matrix::identity(int64_t size) {
  Matrix result(size, size);
  for (int64_t i = 0; i < size; ++i) result.row(i)[i] = 1;
  return result;
}

Matrix Matrix::with_room(int64_t row_count, int64_t column_count) {
  Matrix result;
  result.rows = row_count;
  result.columns = column_count;
  result.values.reserve(row_count * column_count + kFactorPadding);
  return result;
}

float* Matrix::append(int64_t count) {
  values.resize(values.size() + count);
  return values.data() + values.size() - count;
}

Matrix Matrix::slice(Range wanted_rows) const {
  Matrix result(wanted_rows.size(), columns);
  std::copy(row(wanted_rows.begin), row(wanted_rows.end), result.values.begin());
  return result;
}

Matrix Matrix::transposed() const {
  Matrix result(columns, rows);
  for (int64_t i = 0; i < rows; ++i) {
    cancellation_point();
    for (int64_t j = 0; j < columns; ++j) result.row(j)[i] = row(i)[j];
  }
  return result;
}

void Matrix::add(const Matrix& other, float factor) {
  kernels().add_scaled(values.data(), other.values.data(), factor, std::ssize(values));
}

Matrix multiply(const Matrix& left, const Matrix& right) {
  Matrix result(left.rows, right.columns);
  const auto add_scaled = kernels().add_scaled;
  for (int64_t i = 0; i < left.rows; ++i) {
    cancellation_point();
    for (int64_t k = 0; k < left.columns; ++k) add_scaled(result.row(i), right.row(k), left.row(i)[k], right.columns);
  }
  return result;
}

}  // namespace lorabake
