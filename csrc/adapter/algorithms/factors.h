// A product of two thin matrices, which most algorithms are made of.
#pragma once

#include <optional>

#include "adapter/patch.h"

namespace lorabake {

struct Factors {
  Matrix up;    // [rows, rank]
  Matrix down;  // [rank, columns]

  Graph::Node product(Graph& graph, Range rows) const;
  // The factors of a placement's rectangle, scaled. Slices, permutations and the transpose all fold into them.
  LowRankPiece fold(const Placement& placement, float scaling) const&;
  LowRankPiece fold(const Placement& placement, float scaling) &&;
};

// The tensors of such a product. A convolution's kernel lies in `down`, or, in Tucker's form, in a core between them:
//   delta[o, i, k] = Σp Σq up[o, p] · core[p, q, k] · down[q, i]
struct FactorTensors {
  Tensor up;
  Tensor down;
  std::optional<Tensor> core;
  bool is_up_transposed = false;  // stored [rank, rows], as LoHa and LoKr do beside a core
  bool is_down_transposed = false;

  int64_t rows() const { return is_up_transposed ? up.columns() : up.rows(); }
  int64_t rank() const { return is_down_transposed ? down.columns() : down.rows(); }
  int64_t columns() const;
  bool is_consistent() const;
  // Throws if a rank is over the limit. Returns the number of values that `load` multiplies the core out to.
  double checked_expansion() const;
  Factors load(FactorLoader& loader) const;
};

// Takes a product in LyCORIS's naming: `a` on the left, `b` on the right, and perhaps a core. Throws unless they fit
// one another.
FactorTensors take_factors(Module& module, std::string_view a, std::string_view b, std::string_view core = "no core");

}  // namespace lorabake
