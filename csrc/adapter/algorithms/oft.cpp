// LyCORIS's and kohya's OFT rotates blocks of b consecutive rows; BOFT does so in stages, each across twice the span.
// `oft_blocks` is [n, b, b] or [stages, n, b, b]. Strength m moves each rotation R to m·R + (1 − m)·I, and likewise
// the final `rescale`.

#include <cmath>

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/rotations.h"
#include "base/limits.h"

namespace lorabake {
namespace {

constexpr int64_t kMaxStages = 24;

// Q = blocks − blocksᵀ. Here alpha is no scaling: alpha · rows limits the norm of all blocks together.
std::vector<Matrix> skew_blocks(const Matrix& blocks, float limit) {
  std::vector<Matrix> skews;
  double squares = 0;
  for (int64_t row = 0; row < blocks.rows; row += blocks.columns) {
    Matrix& skew = skews.emplace_back(blocks.slice({row, row + blocks.columns}));
    skew.add(skew.transposed(), -1);
    for (const double value : skew.values) squares += value * value;
  }
  const auto norm = static_cast<float>(std::sqrt(squares) + 1e-8);
  if (limit <= 0 || norm <= limit) return skews;
  for (Matrix& skew : skews) {
    for (float& value : skew.values) value *= limit / norm;
  }
  return skews;
}

class Oft final : public LoadedPatch {
 public:
  Oft(const Matrix& blocks, float limit, int64_t rows, bool is_butterfly, Matrix rescale)
      : size_(blocks.columns),
        blocks_per_stage_(rows / size_),
        is_butterfly_(is_butterfly),
        rescale_(std::move(rescale)) {
    for (const Matrix& skew : skew_blocks(blocks, limit)) {
      rotations_.push_back(is_butterfly ? cayley(skew) : cayley(skew).transposed());
    }
  }

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    Graph::Node result = weights;
    for (int64_t stage = 0; stage * blocks_per_stage_ < std::ssize(rotations_); ++stage) {
      if (is_butterfly_) result = interleave(graph, result, stage, false);
      result = rotate(graph, result, stage, rows, strength);
      if (is_butterfly_) result = interleave(graph, result, stage, true);
    }
    if (rescale_.rows != 0) {
      Matrix factors = rescale_.slice(rows);
      for (float& factor : factors.values) factor = 1 + strength * (factor - 1);
      result = ggml_mul(graph.context(), result, graph.input(std::move(factors)));
    }
    return graph.change(weights, result, 1);
  }

 private:
  // W + m · (R − I) · W. A device that rounds a product's operands then rounds the change, and not the weights.
  Graph::Node rotate(Graph& graph, Graph::Node weights, int64_t stage, Range rows, float strength) const {
    const int64_t count = rows.size() / size_;
    const Matrix* first = &rotations_[stage * blocks_per_stage_ + rows.begin / size_];
    Matrix stacked(rows.size(), size_);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const float* rotation = first[i / size_].row(i % size_);
      for (int64_t j = 0; j < size_; ++j) stacked.row(i)[j] = strength * (rotation[j] - (j == i % size_ ? 1.0F : 0.0F));
    }
    ggml_context* context = graph.context();
    Graph::Node change = graph.product(ggml_reshape_3d(context, graph.input(std::move(stacked)), size_, size_, count),
                                       ggml_reshape_3d(context, weights, weights->ne[0], size_, count));
    return ggml_add(context, weights, ggml_reshape_2d(context, change, weights->ne[0], rows.size()));
  }

  // Within each run of 2h rows, h = 2^stage · b / 2, takes the rows in the order 0, h, 1, h + 1, ...
  Graph::Node interleave(Graph& graph, Graph::Node weights, int64_t stage, bool undo) const {
    const int64_t run = size_ << stage;
    std::vector<int32_t> order(weights->ne[1]);
    for (int32_t i = 0; i < std::ssize(order); ++i) {
      const auto source = static_cast<int32_t>(i / run * run + i % run / 2 + i % 2 * (run / 2));
      order[undo ? source : i] = undo ? i : source;
    }
    return ggml_get_rows(graph.context(), weights, graph.indices(order));
  }

  int64_t size_;
  int64_t blocks_per_stage_;
  bool is_butterfly_;
  Matrix rescale_;
  std::vector<Matrix> rotations_;  // stage after stage
};

}  // namespace

void recognise_oft(Module& module, std::vector<Patch>& patches) {
  const std::optional<Tensor> blocks = module.take("oft_blocks");
  if (!blocks) return;
  const std::optional<Tensor> rescale = module.take("rescale");
  const Shape& shape = blocks->shape();
  const bool is_butterfly = shape.size() == 4;
  if ((shape.size() != 3 && !is_butterfly) || shape.back() != shape[shape.size() - 2]) throw module.shape_error();
  const int64_t size = shape.back();
  const int64_t stages = is_butterfly ? shape.front() : 1;
  const int64_t rows = shape[shape.size() - 3] * size;
  if (stages > kMaxStages || rows % (size << (stages - 1)) != 0 || (is_butterfly && size % 2 != 0) ||
      (rescale && rescale->elements() != rows)) {
    throw module.shape_error();
  }
  limit::kRotation.check(size, blocks->name());
  const float largest_norm = module.take_number("alpha").value_or(0) * static_cast<float>(rows);

  Patch& patch = patches.emplace_back();
  patch.algorithm = is_butterfly ? "BOFT" : "OFT";
  patch.expected.rows = rows;
  patch.footprint = {Footprint::Reads::kRowGroup, size << (stages - 1)};
  patch.load = [=, tensor = *blocks](FactorLoader& loader, const ModuleShape&) {
    const Matrix loaded = loader.matrix(tensor, stages * rows);
    return std::make_unique<Oft>(loaded, largest_norm, rows, is_butterfly,
                                 rescale ? loader.matrix(*rescale, rows) : Matrix());
  };
}

}  // namespace lorabake
