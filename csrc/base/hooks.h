// The points at which tests can steer the core. In an ordinary build no_hooks.cpp answers, with constants. The CMake
// option LORABAKE_TEST_HOOKS swaps that file for tests/hooks, which answers from the environment.
#pragma once

#include <string_view>

struct ggml_backend_reg;

namespace lorabake::cuda {
class Runtime;
}

namespace lorabake::hooks {

// Whether every delta comes from its ggml graph, even where there is a tuned kernel.
bool forces_graph();
// Whether no product is computed in integers.
bool forces_f32();
// Which of the instruction sets that this processor can run is used; 0 is the best.
int kernel_set();
// Whether devices count as lacking the ggml operation of this name.
bool device_lacks(std::string_view operation);
// A server's devices for ggml's RPC backend, which has none of its own; or null.
ggml_backend_reg* rpc_server(ggml_backend_reg* rpc);
// A stand-in for CUDA, or null.
const cuda::Runtime* cuda_runtime();

}  // namespace lorabake::hooks
