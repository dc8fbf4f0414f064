// PEFT's and OneTrainer's OFT rotates blocks of b input columns: W' = W · Rᵀ. `oft_R.weight [n, b(b−1)/2]` holds the
// strict upper triangle of each block's Q, row by row. A single block is shared by all.
// OneTrainer differs in two ways. A convolution becomes W · R. And with `scaled_oft`, Q is divided by 2·√(b − 1).

#include <cmath>

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/rotations.h"
#include "base/limits.h"

namespace lorabake {
namespace {

constexpr float kDefaultTerms = 5;

Matrix skew_from_triangle(const float* triangle, int64_t size, float factor) {
  Matrix skew(size, size);
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = i + 1; j < size; ++j, ++triangle) {
      skew.row(i)[j] = factor * *triangle;
      skew.row(j)[i] = -factor * *triangle;
    }
  }
  return skew;
}

// As PEFT trains it. Its series is I + 2Q + 2Q² + ... with the last power counted once, and three terms run as far as
// four. Its exact form turns the other way: (I − Q) · (I + Q)⁻¹.
Matrix rotation(const Matrix& skew, int terms) {
  if (terms == 0) return cayley(skew).transposed();
  const int last = terms == 3 ? 3 : terms - 1;
  Matrix sum = Matrix::identity(skew.rows);
  Matrix power = sum;
  for (int exponent = 1; exponent <= last; ++exponent) {
    power = multiply(power, skew);
    sum.add(power, exponent == last && terms > 2 ? 1 : 2);
  }
  return sum;
}

class PeftOft final : public LoadedPatch {
 public:
  // `factor` multiplies Q. Its sign transposes R.
  PeftOft(const Matrix& triangles, int64_t size, int terms, float factor) : changes_(triangles.rows * size, size) {
    for (int64_t block = 0; block < triangles.rows; ++block) {
      Matrix change = rotation(skew_from_triangle(triangles.row(block), size, factor), terms);
      change.add(Matrix::identity(size), -1);
      std::ranges::copy(change.values, changes_.row(block * size));
    }
  }

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    ggml_context* context = graph.context();
    const int64_t size = changes_.columns;
    const auto swap_rows_and_blocks = [&](Graph::Node node) {
      return ggml_cont(context, ggml_permute(context, node, 0, 2, 1, 3));
    };
    Graph::Node by_block =
        swap_rows_and_blocks(ggml_reshape_3d(context, weights, size, weights->ne[0] / size, rows.size()));
    Graph::Node changes = ggml_reshape_3d(context, graph.factor(changes_), size, size, changes_.rows / size);
    Graph::Node rotated = swap_rows_and_blocks(graph.product_by_rows(by_block, changes));
    return graph.scaled(ggml_reshape_2d(context, rotated, weights->ne[0], rows.size()), strength);
  }

 private:
  Matrix changes_;  // R − I, block under block
};

}  // namespace

void recognise_peft_oft(Module& module, std::vector<Patch>& patches) {
  const std::optional<Tensor> triangles = module.take("oft_R.weight");
  if (!triangles) return;
  const int64_t size = std::llround((1 + std::sqrt(1 + 8 * static_cast<double>(triangles->columns()))) / 2);
  if (triangles->shape().size() != 2 || size * (size - 1) / 2 != triangles->columns()) throw module.shape_error();
  const std::optional<float> declared = module.take_number("oft_series_terms");
  const bool is_scaled = module.take("scaled_oft").has_value();
  const bool is_onetrainer = module.take("oft_onetrainer").has_value() || is_scaled;
  const float factor = is_scaled ? 0.5F / std::sqrt(static_cast<float>(size - 1)) : 1;
  const float terms = declared.value_or(kDefaultTerms);
  if (terms < 0 || terms != std::floor(terms)) throw Error(code::kUnsupported, "its series has ", terms, " terms");
  limit::kSeriesTerms.check(std::llround(std::min(terms, 0x1p62F)), "its series");
  limit::kRotation.check(size, triangles->name());

  Patch& patch = patches.emplace_back();
  patch.algorithm = "OFT";
  (triangles->rows() == 1 ? patch.expected.column_unit : patch.expected.columns) = triangles->rows() * size;
  patch.footprint.reads = Footprint::Reads::kRow;
  if (!declared && !is_onetrainer) {
    patch.warning =
        "no config says how its OFT rotations were computed, so PEFT's default, a series of 5 terms, is used. If it is "
        "OneTrainer's, which turns convolutions the other way, merge the file with the header that OneTrainer wrote";
  }
  patch.load = [=, tensor = *triangles](FactorLoader& loader, const ModuleShape& shape) {
    const bool is_reversed = is_onetrainer && shape.experts == 0 && shape.axes.size() > 2;
    return std::make_unique<PeftOft>(loader.matrix(tensor), size, static_cast<int>(terms),
                                     is_reversed ? -factor : factor);
  };
}

}  // namespace lorabake
