// base/hooks.h, answered by environment variables. emulator.cpp has the one for CUDA.

#include "base/hooks.h"

#include <ggml-backend.h>

#include <cstdlib>

#include "base/error.h"
#include "quant/kernels/kernels.h"

namespace lorabake::hooks {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

bool forces_graph() { return variable("LORABAKE_FORCE_GRAPH") == "1"; }

bool forces_f32() { return variable("LORABAKE_FORCE_F32") == "1"; }

int kernel_set() {
  const std::string_view wanted = variable("LORABAKE_KERNELS");
  if (wanted.empty()) return 0;
  for (int i = 0; kernel_set_name(i) != nullptr; ++i) {
    if (wanted == kernel_set_name(i)) return i;
  }
  throw Error(code::kInvalidArgument, "LORABAKE_KERNELS names ", wanted, ", which this processor cannot run");
}

// ggml's RPC device claims every operation, so a test names one that it is to lack.
bool device_lacks(std::string_view operation) { return variable("LORABAKE_DEVICE_LACKS") == operation; }

ggml_backend_reg_t rpc_server(ggml_backend_reg_t rpc) {
  const char* endpoint = std::getenv("LORABAKE_RPC_SERVER");
  if (endpoint == nullptr) return nullptr;
  using Connect = ggml_backend_reg_t (*)(const char*);
  const auto connect = reinterpret_cast<Connect>(ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
  return connect == nullptr ? nullptr : connect(endpoint);
}

}  // namespace lorabake::hooks
