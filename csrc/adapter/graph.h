// One ggml graph, built and run once: the portable definition of a patch's delta.
#pragma once

#include <ggml-cpp.h>
#include <ggml.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "adapter/matrix.h"

namespace lorabake {

class Device;

// Owns a graph's nodes and inputs. ggml ends the process on a shape that does not fit, so algorithms check theirs
// before they build anything.
class Graph {
 public:
  using Node = ggml_tensor*;

  // Without a device, for the CPU.
  explicit Graph(Device* device = nullptr);

  ggml_context* context() const { return context_.get(); }

  Node input(Matrix matrix);
  Node indices(const std::vector<int32_t>& values);
  // left · right, as on paper. With a third axis, each of its slices in turn.
  Node product(Node left, Node right);
  // left · rightᵀ, which needs no transposed copy.
  Node product_by_rows(Node left, Node right);
  Node scaled(Node node, float factor) const { return ggml_scale(context(), node, factor); }
  // strength · (after − before)
  Node change(Node before, Node after, float strength) const {
    return scaled(ggml_sub(context(), after, before), strength);
  }

  Matrix compute(Node result);
  // The result, or nothing if the device has no memory for it.
  std::optional<Matrix> compute_on_device(Node result);

 private:
  ggml_cgraph* finish(Node result) const;
  void upload() const;
  double bound(Node node);
  float normaliser(Node node);

  Device* device_;
  std::map<Node, double> bounds_;
  ggml_context_ptr context_;
  std::vector<std::pair<Node, std::vector<float>>> matrices_;
  std::vector<std::pair<Node, std::vector<int32_t>>> indices_;
};

}  // namespace lorabake
