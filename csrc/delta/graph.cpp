#include "delta/graph.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>

#include "base/error.h"

namespace lorabake {
namespace {

// The largest graph is BOFT's, with about a dozen nodes for each of its stages.
constexpr size_t kMostNodes = 512;

}  // namespace

Graph::Graph()
    : context_(
          ggml_init({.mem_size = kMostNodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(kMostNodes, false),
                     .mem_buffer = nullptr,
                     .no_alloc = true})) {}

Graph::Node Graph::input(Matrix matrix) {
  Node node = ggml_new_tensor_2d(context(), GGML_TYPE_F32, matrix.columns, matrix.rows);
  ggml_set_input(node);
  matrices_.emplace_back(node, std::move(matrix.values));
  return node;
}

Graph::Node Graph::indices(const std::vector<int32_t>& values) {
  Node node = ggml_new_tensor_1d(context(), GGML_TYPE_I32, std::ssize(values));
  ggml_set_input(node);
  indices_.emplace_back(node, values);
  return node;
}

Graph::Node Graph::product(Node left, Node right) const {
  // ggml multiplies rows by rows.
  return ggml_mul_mat(context(), ggml_cont(context(), ggml_transpose(context(), right)), left);
}

Matrix Graph::compute(Node result) {
  ggml_set_output(result);
  ggml_cgraph* graph = ggml_new_graph_custom(context(), kMostNodes, false);
  ggml_build_forward_expand(graph, result);

  const ggml_backend_ptr backend(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(backend.get(), 1);  // the bands are what runs side by side
  const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend.get())));
  if (!ggml_gallocr_alloc_graph(allocator.get(), graph)) throw Error(code::kOutOfMemory, "no memory for a ggml graph");

  const auto upload = [](const auto& inputs) {
    for (const auto& [node, values] : inputs) {
      if (node->buffer != nullptr) ggml_backend_tensor_set(node, values.data(), 0, ggml_nbytes(node));
    }
  };
  upload(matrices_);
  upload(indices_);
  if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) {
    throw Error(code::kOutOfMemory, "ggml could not run a graph");
  }
  Matrix values(ggml_nrows(result), result->ne[0]);
  ggml_backend_tensor_get(result, values.values.data(), 0, ggml_nbytes(result));
  return values;
}

}  // namespace lorabake
