#include "merge/backend.h"

namespace lorabake {

Backend choose_backend(const std::string& asked) {
  Backend backend;
  if (asked != "cpu" && asked != "auto") backend.device = find_device(asked);
  backend.allows_fused_kernel = asked != "cpu";
  return backend;
}

}  // namespace lorabake
