// Runs a patch's graph, which knows only its module, for a rectangle of a stored tensor.
#pragma once

#include <functional>
#include <memory>

#include "adapter/lora_model.h"

namespace lorabake {

// Some rows of a stored tensor, as the patch is to see them. Empty if the patch does not need that tensor.
using RowReader = std::function<Matrix(size_t tensor, Range rows)>;

struct PlacedGraph {
  const BoundPatch& bound;
  const LoadedPatch& loaded;
  bool reads_weights;
  RowReader read;
  ResidentFactors* resident = nullptr;  // on the device that is to compute it; null: the CPU

  // Throws if the device's result is checked, and is not the CPU's.
  std::unique_ptr<Term> evaluate(const Placement& placement, float strength) const;
};

}  // namespace lorabake
