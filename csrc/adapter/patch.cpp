#include "adapter/patch.h"

#include <cmath>

#include "base/cancellation.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

std::string size_text(int64_t size) { return size == 0 ? "any" : std::to_string(size); }

// Their squares sum to a finite number, unless one is not finite or very large.
bool are_finite(const float* values, int64_t count) {
  return std::isfinite(kernels().dot(values, values, count)) ||
         std::all_of(values, values + count, [](float value) { return std::isfinite(value); });
}

}  // namespace

std::unique_ptr<Term> LoadedPatch::tuned_term(const Placement& placement, float strength) const {
  std::optional<std::vector<LowRankPiece>> pieces = low_rank(placement, strength);
  return pieces ? low_rank_term(std::move(*pieces)) : nullptr;
}

Matrix FactorLoader::read_rows(const Tensor& tensor, Range rows, int64_t columns, Hash* hash) {
  if (!tensor.type().decodable) {
    throw Error(code::kUnsupported, tensor.source()->label(), ": ", tensor.name(), " is of type ", tensor.type().name,
                ", which does not hold weights");
  }
  // Each piece is checked and hashed while it is in the cache. A strided one would cost a read of nearly all.
  constexpr int64_t kPiece = 1 << 16;
  constexpr int64_t kHashedOfAPiece = kPiece / 8;
  const Range elements = rows.scaled(columns);
  Matrix result = Matrix::with_room(rows.size(), columns);
  if (!tensor.strides().empty()) read_values(tensor, elements, result.append(elements.size()));
  for (int64_t done = 0; done < elements.size(); done += kPiece) {
    cancellation_point();
    const Range piece = elements.intersect({elements.begin + done, elements.begin + done + kPiece});
    if (tensor.strides().empty()) read_values(tensor, piece, result.append(piece.size()));
    const float* values = &result.values[done];
    if (!are_finite(values, piece.size())) {
      throw Error(code::kNotFinite, tensor.source()->label(), ": ", tensor.name(),
                  " holds NaN or infinity; the training diverged or the file is damaged, so use an earlier checkpoint");
    }
    if (hash != nullptr) hash->add(values, std::min(piece.size(), kHashedOfAPiece) * sizeof(float));
  }
  return result;
}

Matrix FactorLoader::matrix(const Tensor& tensor, int64_t rows) {
  return read_rows(tensor, {0, rows}, tensor.elements() / rows, &hash_);
}

void FactorLoader::hash_prefix(const Tensor& tensor) {
  read_rows(tensor, {0, 1}, std::min<int64_t>(tensor.elements(), 1 << 16), &hash_);
}

bool ExpectedShape::fits(const ModuleShape& shape) const {
  const auto agrees = [](int64_t wanted, int64_t actual) { return wanted == 0 || wanted == actual; };
  return agrees(rows, shape.rows) && agrees(columns, shape.columns) && agrees(channels, shape.channels()) &&
         agrees(experts, shape.experts) && shape.columns % column_unit == 0 && shape.rows >= min_rows;
}

std::string ExpectedShape::describe() const {
  if (experts != 0) return shape_text({experts, rows / experts, columns});
  const std::string across =
      column_unit > 1 ? text("a multiple of ", column_unit) : size_text(columns != 0 ? columns : channels);
  const bool has_kernel = channels != 0 && columns != 0 && channels != columns;
  const std::string down = min_rows > 0 ? text("at least ", min_rows) : size_text(rows);
  return text("[", down, ", ", across, "]", has_kernel ? text(" with ", channels, " input channels") : "");
}

}  // namespace lorabake
