// A ggml device whose memory is not the tests' own: the CPU, served by RPC on 127.0.0.1, with a GPU's limits.
//
//   lorabake-test-server PORT FREE_BYTES LARGEST_BUFFER f32|f16 OPERATION FACTOR FIRST LEAST_COLUMNS
//
// With f16, the operands of products are rounded to half precision, as Metal rounds them. The results of OPERATION are
// multiplied by FACTOR where they have LEAST_COLUMNS or more, from the FIRST such result on; "exit" for a factor ends
// the server there. It prints the size of each upload.

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>
#include <ggml-impl.h>
#include <ggml-rpc.h>

#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <vector>

namespace {

size_t free_bytes;
size_t largest_buffer;
bool rounds_operands;
ggml_backend_device device;
ggml_backend_buffer_type buffer_type;
decltype(ggml_backend_i::graph_compute) compute_in_f32;
decltype(ggml_backend_buffer_i::set_tensor) set_tensor;

struct Fault {
  std::string operation;
  std::string factor;
  int64_t sound_results_left = 0;
  int64_t least_columns = 0;

  void apply(ggml_tensor* node) {
    if (operation != ggml_op_name(node->op) || node->ne[0] < least_columns || sound_results_left-- > 0) return;
    if (factor == "exit") std::_Exit(1);
    const float number = std::stof(factor);
    for (float& value : std::span(static_cast<float*>(node->data), ggml_nelements(node))) value *= number;
  }
} fault;

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
  for (int i = 0; i < graph->n_nodes; ++i) {
    ggml_tensor* node = graph->nodes[i];
    const ggml_tensor original = *node;
    ggml_tensor operands[2];
    std::vector<float> values[2];
    for (int side = 0; side < 2 && rounds_operands && node->op == GGML_OP_MUL_MAT; ++side) {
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
    fault.apply(node);
  }
  return GGML_STATUS_SUCCESS;
}

ggml_backend_t start_backend(ggml_backend_dev_t /*device*/, const char* /*parameters*/) {
  ggml_backend_t backend = ggml_backend_cpu_init();
  backend->device = &device;
  compute_in_f32 = backend->iface.graph_compute;
  backend->iface.graph_compute = compute;
  return backend;
}

void upload(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
  std::printf("upload %zu\n", size);
  std::fflush(stdout);
  set_tensor(buffer, tensor, data, offset, size);
}

// Fresh memory is NaN, so that no result can rest on it.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t /*type*/, size_t size) {
  if (size > largest_buffer) return nullptr;
  ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
  if (buffer == nullptr) return nullptr;
  ggml_backend_buffer_clear(buffer, 0xFF);
  set_tensor = buffer->iface.set_tensor;
  buffer->iface.set_tensor = upload;
  return buffer;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 9) return 2;
  const std::string endpoint = "127.0.0.1:" + std::to_string(std::stoi(arguments[1]));
  free_bytes = std::stoull(arguments[2]);
  largest_buffer = std::stoull(arguments[3]);
  rounds_operands = std::string(arguments[4]) == "f16";
  fault = {arguments[5], arguments[6], std::stoll(arguments[7]), std::stoll(arguments[8])};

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
