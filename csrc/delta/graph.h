// One ggml graph, built and run once: the portable definition of a patch's delta.
#pragma once

#include <ggml-cpp.h>
#include <ggml.h>

#include <cstdint>
#include <vector>

#include "delta/matrix.h"

namespace lorabake {

// ggml ends the process on a shape that does not fit, so algorithms check theirs before they build anything.
class Graph {
 public:
  using Node = ggml_tensor*;

  Graph();

  ggml_context* context() const { return context_.get(); }

  Node input(Matrix matrix);
  Node indices(const std::vector<int32_t>& values);
  // left · right, as on paper. With a third axis, each of its slices in turn.
  Node product(Node left, Node right) const;
  Node scaled(Node node, float factor) const { return ggml_scale(context(), node, factor); }
  // strength · (after − before)
  Node change(Node before, Node after, float strength) const {
    return scaled(ggml_sub(context(), after, before), strength);
  }

  Matrix compute(Node result);

 private:
  ggml_context_ptr context_;
  std::vector<std::pair<Node, std::vector<float>>> matrices_;
  std::vector<std::pair<Node, std::vector<int32_t>>> indices_;
};

}  // namespace lorabake
