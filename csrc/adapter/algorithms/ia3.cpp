// IA3 scales each row, or each input channel: D = W ⊙ (v − neutral). LyCORIS's neutral value is 0, and PEFT's is 1.

#include "adapter/algorithms/algorithms.h"

namespace lorabake {
namespace {

class Ia3 final : public LoadedPatch {
 public:
  // One column for rows, or one row for columns.
  Ia3(Matrix gains, Axis axis) : gains_(std::move(gains)), axis_(axis) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    Graph::Node gains = graph.input(axis_ == Axis::kRows ? gains_.slice(rows) : gains_);
    return graph.scaled(ggml_mul(graph.context(), weights, gains), strength);
  }

 private:
  Matrix gains_;
  Axis axis_;
};

Patch ia3_patch(const Tensor& vector, Axis axis, float neutral) {
  Patch patch;
  patch.algorithm = "IA3";
  (axis == Axis::kRows ? patch.expected.rows : patch.expected.channels) = vector.elements();
  patch.footprint.reads = Footprint::Reads::kElement;
  patch.load = [=](FactorLoader& loader, const ModuleShape& shape) {
    const Matrix values = loader.matrix(vector, 1);
    Matrix gains = axis == Axis::kRows ? Matrix(shape.rows, 1) : Matrix(1, shape.columns);
    const size_t repeats = gains.values.size() / values.values.size();
    for (size_t i = 0; i < gains.values.size(); ++i) gains.values[i] = values.values[i / repeats] - neutral;
    return std::make_unique<Ia3>(std::move(gains), axis);
  };
  return patch;
}

}  // namespace

void recognise_ia3(Module& module, std::vector<Patch>& patches) {
  if (const std::optional<float> on_input = module.take_number("on_input")) {
    patches.push_back(ia3_patch(module.require("weight"), *on_input == 0 ? Axis::kRows : Axis::kChannels, 0));
  }
  if (const std::optional<Tensor> vector = module.take("ia3_l")) {
    const Axis axis = vector->rows() == vector->elements() ? Axis::kRows : Axis::kChannels;
    patches.push_back(ia3_patch(*vector, axis, 1));
    if (axis != Axis::kRows) return;
    // PEFT scales the layer's output, and so its bias too.
    Patch& bias = patches.emplace_back(ia3_patch(*vector, axis, 1));
    bias.parameter = Parameter::kBias;
    bias.is_optional = true;
  }
}

}  // namespace lorabake
