#include "adapter/patch.h"

#include <cmath>

#include "quant/codec.h"

namespace lorabake {
namespace {

std::string size_text(int64_t size) { return size == 0 ? "any" : std::to_string(size); }

}  // namespace

std::unique_ptr<Term> LoadedPatch::tuned_term(const Placement& placement, float strength) const {
  std::optional<std::vector<LowRankPiece>> pieces = low_rank(placement, strength);
  return pieces ? low_rank_term(std::move(*pieces)) : nullptr;
}

Matrix FactorLoader::read_rows(const Tensor& tensor, Range rows, int64_t columns) {
  if (!tensor.type().decodable) {
    throw Error(code::kUnsupported, tensor.source()->label(), ": ", tensor.name(), " is of type ", tensor.type().name,
                ", which does not hold weights");
  }
  Matrix result(rows.size(), columns);
  read_values(tensor, rows.scaled(columns), result.values.data());
  int bad = 0;  // counted rather than searched for, so that the loop vectorises
  for (const float value : result.values) bad |= static_cast<int>(!std::isfinite(value));
  if (bad != 0) {
    throw Error(code::kNotFinite, tensor.source()->label(), ": ", tensor.name(),
                " holds NaN or infinity; the training diverged or the file is damaged, so use an earlier checkpoint");
  }
  return result;
}

Matrix FactorLoader::matrix(const Tensor& tensor, int64_t rows) {
  Matrix result = read_rows(tensor, {0, rows}, tensor.elements() / rows);
  hash_.add(result.values.data(), result.values.size() * sizeof(float));
  return result;
}

void FactorLoader::hash_prefix(const Tensor& tensor) {
  const Matrix start = read_rows(tensor, {0, 1}, std::min<int64_t>(tensor.elements(), 1 << 16));
  hash_.add(start.values.data(), start.values.size() * sizeof(float));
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
