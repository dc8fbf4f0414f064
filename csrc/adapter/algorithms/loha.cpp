// LoHa: D = s · (w1_a · w1_b) ⊙ (w2_a · w2_b). The scaling applies once, not once for each product.

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/factors.h"

namespace lorabake {
namespace {

class Loha final : public LoadedPatch {
 public:
  Loha(Factors first, Factors second, float scaling)
      : first_(std::move(first)), second_(std::move(second)), scaling_(scaling) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node /*weights*/, float strength) const override {
    return graph.scaled(ggml_mul(graph.context(), first_.product(graph, rows), second_.product(graph, rows)),
                        strength * scaling_);
  }

  std::unique_ptr<Term> tuned_term(const Placement& placement, float strength) const override {
    return hadamard_term(first_.fold(placement, strength * scaling_), second_.fold(placement, 1));
  }

 private:
  Factors first_;
  Factors second_;
  float scaling_;
};

}  // namespace

void recognise_loha(Module& module, std::vector<Patch>& patches) {
  if (!module.has_any({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"})) return;
  const FactorTensors first = take_factors(module, "hada_w1_a", "hada_w1_b", "hada_t1");
  const FactorTensors second = take_factors(module, "hada_w2_a", "hada_w2_b", "hada_t2");
  if (first.rows() != second.rows() || first.columns() != second.columns()) throw module.shape_error();

  Patch& patch = patches.emplace_back();
  patch.algorithm = "LoHa";
  patch.expected = {.rows = first.rows(), .columns = first.columns()};
  patch.rank = first.rank();
  patch.expanded_values = first.checked_expansion() + second.checked_expansion();
  patch.scaling = module.take_scaling(patch.rank);
  patch.load = [=, scaling = patch.scaling->value](FactorLoader& loader, const ModuleShape&) {
    Factors loaded_first = first.load(loader);
    return std::make_unique<Loha>(std::move(loaded_first), second.load(loader), scaling);
  };
}

}  // namespace lorabake
