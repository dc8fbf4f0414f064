// LoHa: D = s · (w1_a · w1_b) ⊙ (w2_a · w2_b). The scaling applies once, not once for each product.

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/factors.h"
#include "adapter/integer_term.h"

namespace lorabake {
namespace {

// Two pieces at the same place, multiplied weight by weight.
template <class Piece, class Kernel>
class HadamardTerm final : public Term {
 public:
  HadamardTerm(Piece first, Piece second, Kernel kernel)
      : first_(std::move(first)), second_(std::move(second)), kernel_(kernel) {}

  void add(const Tile& delta, const float* weights) const override { add_written(delta, weights); }

  void write(const Tile& delta, const float* /*weights*/) const override {
    multiply(first_, kernel_, Combine::kReplace, delta);
    multiply(second_, kernel_, Combine::kMultiply, delta);
  }

  std::unique_ptr<Term> in_integers() const override;

 private:
  Piece first_;
  Piece second_;
  Kernel kernel_;
};

template <class Piece, class Kernel>
std::unique_ptr<Term> hadamard_term(Piece first, Piece second, Kernel kernel) {
  return std::make_unique<HadamardTerm<Piece, Kernel>>(std::move(first), std::move(second), kernel);
}

template <class Piece, class Kernel>
std::unique_ptr<Term> HadamardTerm<Piece, Kernel>::in_integers() const {
  if constexpr (std::is_same_v<Piece, PackedPiece>) {
    std::optional<IntegerPiece> first = IntegerPiece::of({&first_});
    std::optional<IntegerPiece> second = IntegerPiece::of({&second_});
    if (first && second) return hadamard_term(std::move(*first), std::move(*second), kernels().integers->multiply);
  }
  return nullptr;
}

class Loha final : public LoadedPatch {
 public:
  Loha(Factors first, Factors second, float scaling)
      : first_(std::move(first)), second_(std::move(second)), scaling_(scaling) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node /*weights*/, float strength) const override {
    return graph.scaled(ggml_mul(graph.context(), first_.product(graph, rows), second_.product(graph, rows)),
                        strength * scaling_);
  }

  std::unique_ptr<Term> tuned_term(const Placement& placement, float strength) const override {
    return hadamard_term(PackedPiece(first_.fold(placement, strength * scaling_)),
                         PackedPiece(second_.fold(placement, 1)), kernels().multiply);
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
