#include "adapter/algorithms/rotations.h"

#include "base/cancellation.h"

namespace lorabake {

// Equal to 2 · (I − Q)⁻¹ − I. Gauss-Jordan needs no pivoting here: the symmetric part of I − Q is I, so every pivot
// is at least 1.
Matrix cayley(const Matrix& skew) {
  const int64_t size = skew.rows;
  std::vector<double> inverse(skew.values.size());
  for (int64_t i = 0; i < size * size; ++i) inverse[i] = (i % (size + 1) == 0 ? 1.0 : 0.0) - skew.values[i];

  for (int64_t k = 0; k < size; ++k) {
    cancellation_point();
    double* pivot_row = &inverse[k * size];
    const double reciprocal = 1 / pivot_row[k];
    pivot_row[k] = 1;
    for (int64_t j = 0; j < size; ++j) pivot_row[j] *= reciprocal;
    for (int64_t i = 0; i < size; ++i) {
      if (i == k) continue;
      double* row = &inverse[i * size];
      const double factor = row[k];
      row[k] = 0;
      for (int64_t j = 0; j < size; ++j) row[j] -= factor * pivot_row[j];
    }
  }

  Matrix rotation(size, size);
  for (int64_t i = 0; i < size * size; ++i)
    rotation.values[i] = static_cast<float>(2 * inverse[i] - (i % (size + 1) == 0 ? 1 : 0));
  return rotation;
}

}  // namespace lorabake
