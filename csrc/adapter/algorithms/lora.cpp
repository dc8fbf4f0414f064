// LoRA and LoCon: D = s · up · down. A stack of experts has a pair for each.

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/factors.h"
#include "base/limits.h"

namespace lorabake {
namespace {

class Lora final : public LoadedPatch {
 public:
  Lora(Factors factors, float scaling) : factors_(std::move(factors)), scaling_(scaling) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node /*weights*/, float strength) const override {
    return graph.scaled(factors_.product(graph, rows), strength * scaling_);
  }

  std::optional<std::vector<LowRankPiece>> low_rank(const Placement& placement, float strength) const override {
    std::vector<LowRankPiece> pieces;
    pieces.push_back(factors_.fold(placement, strength * scaling_));
    return pieces;
  }

  std::optional<std::vector<LowRankPiece>> take_low_rank(const Placement& placement, float strength) override {
    std::vector<LowRankPiece> pieces;
    pieces.push_back(std::move(factors_).fold(placement, strength * scaling_));
    return pieces;
  }

 private:
  Factors factors_;
  float scaling_;
};

class ExpertLora final : public LoadedPatch {
 public:
  // up is [experts · out, rank] and down [experts · rank, in].
  ExpertLora(Matrix up, Matrix down, int64_t experts, float scaling)
      : up_(std::move(up)), down_(std::move(down)), expert_rows_(up_.rows / experts), scaling_(scaling) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node /*weights*/, float strength) const override {
    ggml_context* context = graph.context();
    const Range experts = {rows.begin / expert_rows_, rows.end / expert_rows_};
    const int64_t rank = up_.columns;
    Graph::Node up = ggml_reshape_3d(context, graph.input(up_.slice(rows)), rank, expert_rows_, experts.size());
    Graph::Node down =
        ggml_reshape_3d(context, graph.factor(down_, experts.scaled(rank)), down_.columns, rank, experts.size());
    return graph.scaled(ggml_reshape_2d(context, graph.product(up, down), down_.columns, rows.size()),
                        strength * scaling_);
  }

  // One piece for each run of stored rows (or columns) that lies within one expert.
  std::optional<std::vector<LowRankPiece>> low_rank(const Placement& placement, float strength) const override {
    const Span& all = placement.module_rows();
    std::vector<LowRankPiece> pieces;
    for (Range run = {all.stored.begin, all.stored.begin}; run.begin < all.stored.end; run.begin = run.end) {
      const int64_t expert = all.source(run.begin) / expert_rows_;
      while (run.end < all.stored.end && all.source(run.end) / expert_rows_ == expert) ++run.end;
      pieces.push_back(fold_expert(expert, placement, run, strength));
    }
    return pieces;
  }

 private:
  LowRankPiece fold_expert(int64_t expert, Placement placement, Range run, float strength) const {
    const Range one = {expert, expert + 1};
    Span& span = placement.transposed ? placement.columns : placement.rows;
    auto within_expert = std::make_shared<std::vector<int64_t>>();
    for (int64_t i = run.begin; i < run.end; ++i) within_expert->push_back(span.source(i) % expert_rows_);
    span = {run, 0, std::move(within_expert)};
    return Factors{up_.slice(one.scaled(expert_rows_)), down_.slice(one.scaled(up_.columns))}.fold(placement,
                                                                                                   strength * scaling_);
  }

  Matrix up_;
  Matrix down_;
  int64_t expert_rows_;
  float scaling_;
};

Patch lora_patch(Module& module, const FactorTensors& tensors) {
  if (!tensors.is_consistent()) throw module.shape_error();
  Patch patch;
  patch.algorithm = tensors.down.shape().size() > 2 ? "LoCon" : "LoRA";
  patch.expected = {.rows = tensors.rows(), .columns = tensors.columns()};
  patch.rank = tensors.rank();
  patch.expanded_values = tensors.checked_expansion();
  patch.scaling = module.take_scaling(patch.rank);
  patch.load = [tensors, scaling = patch.scaling->value](FactorLoader& loader, const ModuleShape&) {
    return std::make_unique<Lora>(tensors.load(loader), scaling);
  };
  return patch;
}

// [experts, out, r] with [experts, r, in], as opposed to a 1-D convolution's [out, r, 1] with [r, in, k].
bool is_stack(const Shape& up, const Shape& down) {
  if (up.size() != 3 || down.size() != 3) return false;
  const bool is_convolution = up[2] == 1 && up[1] == down[0];
  return !is_convolution && up[0] == down[0] && up[2] == down[1];
}

Patch expert_patch(Module& module, const Tensor& up, const Tensor& down) {
  const int64_t experts = up.rows();
  const int64_t rank = up.shape()[2];
  limit::kRank.check(rank, up.name());
  Patch patch;
  patch.algorithm = "LoRA";
  patch.expected = {.rows = experts * up.shape()[1], .columns = down.shape()[2], .experts = experts};
  patch.footprint.row_group = up.shape()[1];
  patch.rank = rank;
  patch.scaling = module.take_scaling(rank);
  patch.load = [=, scaling = patch.scaling->value](FactorLoader& loader, const ModuleShape& shape) {
    Matrix left = loader.matrix(up, shape.rows);
    return std::make_unique<ExpertLora>(std::move(left), loader.matrix(down, experts * rank), experts, scaling);
  };
  return patch;
}

}  // namespace

void recognise_lora(Module& module, std::vector<Patch>& patches) {
  if (module.has_any({"lora_embedding_A", "lora_embedding_B"})) {
    // D = (B · A)ᵀ, for a table of [vocabulary, width].
    const Tensor first = module.require("lora_embedding_A");
    const Tensor second = module.require("lora_embedding_B");
    patches.push_back(lora_patch(module, {first, second, {}, true, true}));
    patches.back().is_embedding = true;
  }
  if (!module.has_any({"lora_up.weight", "lora_down.weight", "lora_mid.weight", "lora_up.bias"})) return;
  const Tensor up = module.require("lora_up.weight");
  const Tensor down = module.require("lora_down.weight");
  if (is_stack(up.shape(), down.shape())) {
    patches.push_back(expert_patch(module, up, down));
  } else {
    // Named, because GCC 12 unwinds a half-built temporary aggregate after its storage has ended.
    const FactorTensors factors = {up, down, module.take("lora_mid.weight")};
    patches.push_back(lora_patch(module, factors));
  }
  if (const std::optional<Tensor> bias = module.take("lora_up.bias")) {
    patches.push_back(
        difference_patch("bias", Parameter::kBias, *bias, module.take_scaling(patches.back().rank).value));
  }
}

}  // namespace lorabake
