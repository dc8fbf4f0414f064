#include "adapter/patch.h"

#include <cmath>

#include "adapter/algorithms/algorithms.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

struct Unmergeable {
  std::string_view suffix;
  std::string_view reason;
};

constexpr Unmergeable kUnmergeable[] = {
    {"q_layer", "T-LoRA cannot be merged, as its initial factors are not in the file"},
    {"bias_indices", "LyCORIS's sparse residual is not supported; extract the adapter again without it"},
    {"factor_scale", "its factors are scaled fp8, which is not supported; use the 16-bit version of the adapter"},
    {"boft_R", "PEFT's BOFT is not supported; merge it with PEFT"},
    {"lora_diag", "KaSA rewrites the base by SVD and cannot be merged from this file; merge it with PEFT"},
};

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

std::vector<Patch> recognise(Module& module) {
  for (const auto& [suffix, reason] : kUnmergeable) {
    if (module.has(suffix)) throw Error(code::kUnsupported, reason);
  }
  std::vector<Patch> patches;
  for (const Recogniser recogniser : kRecognisers) recogniser(module, patches);
  if (patches.empty()) throw Error(code::kIncompleteAdapter, "the factors that it belongs to are missing");
  module.take("alpha");  // trainers write one beside patches that have no scaling, too
  module.check_all_taken();
  for (Patch& patch : patches) patch.stored_values = module.stored_values();
  return patches;
}

}  // namespace lorabake
