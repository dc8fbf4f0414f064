#include "adapter/graph.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>

#include <bit>
#include <cmath>
#include <span>

#include "base/cancellation.h"
#include "base/error.h"
#include "device/device.h"

namespace lorabake {
namespace {

// The largest graph is BOFT's, with about fifteen nodes for each of its stages.
constexpr size_t kMaxNodes = 1024;

// The bits of magnitudes are in the same order as their values, and integers are compared many at a time.
float largest_magnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU);
  return std::bit_cast<float>(largest);
}

// ggml calls this between nodes. An exception must not pass through its code, and is kept for afterwards.
bool is_cancelled(void* reason) {
  try {
    cancellation_point();
    return false;
  } catch (...) {
    *static_cast<std::exception_ptr*>(reason) = std::current_exception();
    return true;
  }
}

Matrix download(Graph::Node node) {
  Matrix values(ggml_nrows(node), node->ne[0]);
  ggml_backend_tensor_get(node, values.values.data(), 0, ggml_nbytes(node));
  return values;
}

}  // namespace

std::optional<float> ResidentFactors::place(ggml_tensor* tensor, const Matrix& factor) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = copies_.try_emplace(&factor);
  Copy& copy = entry->second;
  if (is_new) copy = {device_.allocate(ggml_nbytes(tensor)), largest_magnitude(factor.values)};
  if (!copy.buffer) return std::nullopt;
  if (ggml_backend_tensor_alloc(copy.buffer.get(), tensor, ggml_backend_buffer_get_base(copy.buffer.get())) !=
      GGML_STATUS_SUCCESS) {
    throw Error(code::kOutOfMemory, "the device ", device_.name(), " cannot hold a factor").with(remedy::kCpuBackend);
  }
  if (is_new) ggml_backend_tensor_set(tensor, factor.values.data(), 0, ggml_nbytes(tensor));
  return copy.largest_magnitude;
}

Graph::Graph(ResidentFactors* resident)
    : resident_(resident),
      context_(ggml_init({.mem_size = kMaxNodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(kMaxNodes, false),
                          .mem_buffer = nullptr,
                          .no_alloc = true})) {}

Graph::Node Graph::input(Matrix matrix) {
  Node node = ggml_new_tensor_2d(context(), GGML_TYPE_F32, matrix.columns, matrix.rows);
  return to_upload(node, matrices_.emplace_back(std::move(matrix.values)).data());
}

Graph::Node Graph::factor(const Matrix& matrix, Range rows) {
  if (resident_ != nullptr) {
    Node whole = ggml_new_tensor_2d(context(), GGML_TYPE_F32, matrix.columns, matrix.rows);
    if (const std::optional<float> largest = resident_->place(whole, matrix)) {
      bounds_[whole] = *largest;
      if (rows.size() == matrix.rows) return whole;
      return ggml_view_2d(context(), whole, matrix.columns, rows.size(), whole->nb[1], rows.begin * whole->nb[1]);
    }
  }
  return to_upload(ggml_new_tensor_2d(context(), GGML_TYPE_F32, matrix.columns, rows.size()), matrix.row(rows.begin));
}

Graph::Node Graph::indices(const std::vector<int32_t>& values) {
  return to_upload(ggml_new_tensor_1d(context(), GGML_TYPE_I32, std::ssize(values)),
                   indices_.emplace_back(values).data());
}

Graph::Node Graph::to_upload(Node node, const void* data) {
  ggml_set_input(node);
  uploads_[node] = data;
  return node;
}

Graph::Node Graph::product(Node left, Node right) {
  return product_by_rows(left, ggml_cont(context(), ggml_transpose(context(), right)));
}

Graph::Node Graph::product_by_rows(Node left, Node right) {
  if (resident_ == nullptr) return ggml_mul_mat(context(), right, left);
  // Metal rounds the operands to half precision, whose range a trained factor may leave at either end.
  const float left_factor = normaliser(left);
  const float right_factor = normaliser(right);
  Node result = ggml_mul_mat(context(), scaled(right, right_factor), scaled(left, left_factor));
  ggml_prec_set_acc(result, GGML_PREC_F32);
  return scaled(result, 1 / (left_factor * right_factor));
}

// The power of two, and so the exact factor, that brings a node's bound near the top of half's range.
float Graph::normaliser(Node node) {
  constexpr int kTopExponent = 14;
  constexpr int kMaxShift = 60;  // two of them still multiply to a float
  const double largest = bound(node);
  if (!std::isnormal(largest)) return 1;
  return std::ldexp(1.0F, std::clamp(kTopExponent - std::ilogb(largest), -kMaxShift, kMaxShift));
}

// No element of the node is larger than this in magnitude.
double Graph::bound(Node node) {
  if (const auto known = bounds_.find(node); known != bounds_.end()) return known->second;
  const auto source = [&](int index) { return bound(node->src[index]); };
  double result = 0;
  switch (node->op) {
    case GGML_OP_NONE:
      result =
          largest_magnitude({static_cast<const float*>(uploads_.at(node)), static_cast<size_t>(ggml_nelements(node))});
      break;
    case GGML_OP_ADD:
    case GGML_OP_SUB:
      result = source(0) + source(1);
      break;
    case GGML_OP_MUL:
      result = source(0) * source(1);
      break;
    case GGML_OP_MUL_MAT:
      result = source(0) * source(1) * static_cast<double>(node->src[0]->ne[0]);
      break;
    case GGML_OP_SCALE:
      result = source(0) * std::abs(std::bit_cast<float>(node->op_params[0]));
      break;
    default:  // the algorithms' other operations only move elements
      result = source(0);
  }
  return bounds_[node] = result;
}

ggml_cgraph* Graph::finish(Node result) const {
  ggml_set_output(result);
  ggml_cgraph* graph = ggml_new_graph_custom(context(), kMaxNodes, false);
  ggml_build_forward_expand(graph, result);
  return graph;
}

void Graph::upload() const {
  for (const auto& [node, data] : uploads_) {
    if (node->buffer != nullptr) ggml_backend_tensor_set(node, data, 0, ggml_nbytes(node));
  }
}

Matrix Graph::compute(Node result) {
  ggml_cgraph* graph = finish(result);
  const ggml_backend_ptr backend(ggml_backend_cpu_init());
  ggml_backend_cpu_set_n_threads(backend.get(), 1);  // the bands are what runs side by side
  const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend.get())));
  if (!ggml_gallocr_alloc_graph(allocator.get(), graph)) throw Error(code::kOutOfMemory, "no memory for a ggml graph");
  upload();
  std::exception_ptr cancellation;
  ggml_backend_cpu_set_abort_callback(backend.get(), is_cancelled, &cancellation);
  const ggml_status status = ggml_backend_graph_compute(backend.get(), graph);
  if (cancellation) std::rethrow_exception(cancellation);
  if (status != GGML_STATUS_SUCCESS) throw Error(code::kOutOfMemory, "ggml could not run a graph");
  return download(result);
}

std::optional<Matrix> Graph::compute_on_device(Node result) {
  std::optional<Matrix> values;
  const Device::Work work = {context(), finish(result), [this] { upload(); }, [&] { values = download(result); }};
  if (!resident_->device().compute(work)) return std::nullopt;
  return values;
}

}  // namespace lorabake
