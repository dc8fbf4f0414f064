// GLoRA: D = s · (W · a1 · a2 + b1 · b2). In a convolution, a1 · a2 mixes the input channels.
// Older files swap the meanings of 1 and 2, which only the shapes reveal.

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/factors.h"

namespace lorabake {
namespace {

// matrix ⊗ I: the same mixing at each position of the kernel.
Matrix for_each_kernel_position(const Matrix& matrix, int64_t kernel) {
  Matrix result(matrix.rows * kernel, matrix.columns * kernel);
  for (int64_t i = 0; i < result.rows; ++i) {
    for (int64_t j = 0; j < matrix.columns; ++j) result.row(i)[j * kernel + i % kernel] = matrix.row(i / kernel)[j];
  }
  return result;
}

class Glora final : public LoadedPatch {
 public:
  Glora(Factors mixing, Factors added, float scaling)
      : mixing_(std::move(mixing)), added_(std::move(added)), scaling_(scaling) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    Graph::Node mixed = graph.product(graph.product(weights, graph.factor(mixing_.up)), graph.factor(mixing_.down));
    return graph.scaled(ggml_add(graph.context(), mixed, added_.product(graph, rows)), strength * scaling_);
  }

 private:
  Factors mixing_;
  Factors added_;
  float scaling_;
};

struct GloraTensors {
  FactorTensors mixing;
  FactorTensors added;

  bool is_consistent() const {
    return mixing.is_consistent() && added.is_consistent() && mixing.rows() == mixing.columns() &&
           mixing.rank() == added.rank() && added.columns() % mixing.rows() == 0;
  }
};

}  // namespace

void recognise_glora(Module& module, std::vector<Patch>& patches) {
  if (!module.has_any({"a1.weight", "a2.weight", "b1.weight", "b2.weight"})) return;
  const Tensor a1 = module.require("a1.weight");
  const Tensor a2 = module.require("a2.weight");
  const Tensor b1 = module.require("b1.weight");
  const Tensor b2 = module.require("b2.weight");
  const GloraTensors current = {{a1, a2, {}}, {b1, b2, {}}};
  const GloraTensors old = {{a2, a1, {}}, {b2, b1, {}}};
  // On a square weight both readings fit, and the wrong one takes the width for the rank.
  const bool is_old = old.is_consistent() && (!current.is_consistent() || old.added.rank() < current.added.rank());
  const GloraTensors& tensors = is_old ? old : current;
  if (!tensors.is_consistent()) throw module.shape_error();

  Patch& patch = patches.emplace_back();
  patch.algorithm = "GLoRA";
  patch.expected = {
      .rows = tensors.added.rows(), .columns = tensors.added.columns(), .channels = tensors.mixing.rows()};
  patch.footprint.reads = Footprint::Reads::kRow;
  patch.rank = tensors.added.rank();
  const int64_t kernel = patch.expected.columns / patch.expected.channels;
  const double spread_values = static_cast<double>(patch.expected.columns) * *patch.rank * kernel;
  patch.expanded_values = tensors.added.checked_expansion() + 2 * spread_values;
  patch.scaling = module.take_scaling(patch.rank);
  patch.load = [tensors, scaling = patch.scaling->value](FactorLoader& loader, const ModuleShape& shape) {
    const Factors mixing = tensors.mixing.load(loader);
    Factors spread = {for_each_kernel_position(mixing.up, shape.kernel()),
                      for_each_kernel_position(mixing.down, shape.kernel())};
    return std::make_unique<Glora>(std::move(spread), tensors.added.load(loader), scaling);
  };
}

}  // namespace lorabake
