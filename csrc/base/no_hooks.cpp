#include "base/hooks.h"

namespace lorabake::hooks {

bool forces_graph() { return false; }
bool forces_f32() { return false; }
int kernel_set() { return 0; }
bool device_lacks(std::string_view /*operation*/) { return false; }
ggml_backend_reg* rpc_server(ggml_backend_reg* /*rpc*/) { return nullptr; }
const cuda::Runtime* cuda_runtime() { return nullptr; }

}  // namespace lorabake::hooks
