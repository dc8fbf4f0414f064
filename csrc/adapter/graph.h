// One ggml graph, built and run once: the portable definition of a patch's delta.
#pragma once

#include <ggml-cpp.h>
#include <ggml.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "adapter/matrix.h"

namespace lorabake {

class Device;

// One patch's factors on a device, where the graphs of all bands find them. Each is uploaded when a graph first needs
// it, and is known by its address, so this must not be used once the patch is gone. Any thread may call.
class ResidentFactors {
 public:
  explicit ResidentFactors(Device& device) : device_(device) {}

  Device& device() const { return device_; }
  // Points a new tensor of the factor's shape at its copy, and returns its largest magnitude. Nothing if there is no
  // room.
  std::optional<float> place(ggml_tensor* tensor, const Matrix& factor);

 private:
  struct Copy {
    std::shared_ptr<ggml_backend_buffer> buffer;
    float largest_magnitude = 0;
  };

  Device& device_;
  std::mutex mutex_;
  std::map<const Matrix*, Copy> copies_;
};

// Owns a graph's nodes and inputs. ggml ends the process on a shape that does not fit, so algorithms check theirs
// before they build anything.
class Graph {
 public:
  using Node = ggml_tensor*;

  // For the device that holds these factors, or else for the CPU.
  explicit Graph(ResidentFactors* resident = nullptr);

  ggml_context* context() const { return context_.get(); }

  Node input(Matrix matrix);
  // The same for a matrix that the patch owns and many bands read, or for some of its rows. It stays on the device.
  Node factor(const Matrix& matrix) { return factor(matrix, {0, matrix.rows}); }
  Node factor(const Matrix& matrix, Range rows);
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
  Node to_upload(Node node, const void* data);
  ggml_cgraph* finish(Node result) const;
  void upload() const;
  double bound(Node node);
  float normaliser(Node node);

  ResidentFactors* resident_;
  std::map<Node, double> bounds_;
  ggml_context_ptr context_;
  std::map<Node, const void*> uploads_;
  // What the graph owns of them.
  std::vector<std::vector<float>> matrices_;
  std::vector<std::vector<int32_t>> indices_;
};

}  // namespace lorabake
