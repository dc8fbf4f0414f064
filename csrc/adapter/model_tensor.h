// A model's tensor, with the patches that are bound to it.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "adapter/patch.h"

namespace lorabake {

// A placement, with its tensor's index in the model.
struct Site {
  size_t tensor = 0;
  Placement placement;
};

// A patch, with the places in the model that it changes.
struct BoundPatch {
  Patch patch;
  ModuleShape shape;
  std::vector<Site> sites;
  size_t order = 0;  // a patch sees the weights with all earlier ones applied
  size_t adapter = 0;
  bool spans_tensors = false;  // changing one of its tensors takes the weights of another
};

// A bound patch at one of its sites, with the strength that it has there.
struct AppliedPatch {
  std::shared_ptr<const BoundPatch> bound;
  size_t site = 0;
  float strength = 1;

  const Placement& placement() const { return bound->sites[site].placement; }
};

// A tensor of the model, with the patches on it.
struct ModelTensor {
  std::string role;  // which of a pipeline's models holds it
  Tensor tensor;
  Shape shape;                        // of the result, which may be larger than the input's
  int64_t input_width = 0;            // of the matrix that the placements see
  int64_t width = 0;                  // the same, in the result
  bool has_fixed_width = false;       // a placement has fixed those widths
  std::vector<AppliedPatch> patches;  // in order

  int64_t rows() const { return width == 0 ? 0 : element_count(shape) / width; }
  bool is_replaced() const;
  std::set<size_t> adapters() const;
};

}  // namespace lorabake
