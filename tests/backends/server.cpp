// A ggml device whose memory is not the tests' own: the CPU, served by RPC on 127.0.0.1, with a GPU's limits.
//
//   lorabake-test-server PORT FREE_BYTES LARGEST_BUFFER f32|f16
//
// With f16, the operands of products are rounded to half precision, as Metal rounds them.

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>
#include <ggml-impl.h>
#include <ggml-rpc.h>

#include <string>
#include <vector>

namespace {

size_t free_bytes;
size_t largest_buffer;
bool rounds_operands;
ggml_backend_device device;
ggml_backend_buffer_type buffer_type;
decltype(ggml_backend_i::graph_compute) compute_in_f32;

ggml_status compute_in_half(ggml_backend_t backend, ggml_cgraph* graph) {
  for (int i = 0; i < graph->n_nodes; ++i) {
    ggml_tensor* node = graph->nodes[i];
    const ggml_tensor original = *node;
    ggml_tensor operands[2];
    std::vector<float> values[2];
    for (int side = 0; side < 2 && node->op == GGML_OP_MUL_MAT; ++side) {
      operands[side] = *node->src[side];
      const auto* first = static_cast<const float*>(operands[side].data);
      values[side].assign(first, first + ggml_nbytes(&operands[side]) / sizeof(float));
      for (float& value : values[side]) value = ggml_fp16_to_fp32(ggml_fp32_to_fp16(value));
      operands[side].data = values[side].data();
      node->src[side] = &operands[side];
    }
    ggml_cgraph one = ggml_graph_view(graph, i, i + 1);
    const ggml_status status = compute_in_f32(backend, &one);
    *node = original;
    if (status != GGML_STATUS_SUCCESS) return status;
  }
  return GGML_STATUS_SUCCESS;
}

ggml_backend_t start_backend(ggml_backend_dev_t /*device*/, const char* /*parameters*/) {
  ggml_backend_t backend = ggml_backend_cpu_init();
  backend->device = &device;
  compute_in_f32 = backend->iface.graph_compute;
  if (rounds_operands) backend->iface.graph_compute = compute_in_half;
  return backend;
}

// Fresh memory is NaN, so that no result can rest on it.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t /*type*/, size_t size) {
  if (size > largest_buffer) return nullptr;
  ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
  if (buffer != nullptr) ggml_backend_buffer_clear(buffer, 0xFF);
  return buffer;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) return 2;
  const std::string endpoint = "127.0.0.1:" + std::to_string(std::stoi(arguments[1]));
  free_bytes = std::stoull(arguments[2]);
  largest_buffer = std::stoull(arguments[3]);
  rounds_operands = std::string(arguments[4]) == "f16";

  buffer_type = *ggml_backend_cpu_buffer_type();
  buffer_type.iface.alloc_buffer = allocate;
  device = *ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
  device.iface.init_backend = start_backend;
  device.iface.get_buffer_type = [](ggml_backend_dev_t) { return &buffer_type; };
  device.iface.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = free_bytes; };

  ggml_backend_dev_t devices[] = {&device};
  ggml_backend_rpc_start_server(endpoint.c_str(), nullptr, 1, 1, devices);
  return 1;
}
