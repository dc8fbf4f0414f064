// Chooses where a run computes its deltas. The choice is made once, and `run` takes it as it is.
#pragma once

#include <optional>
#include <string>

#include "device/backends.h"

namespace lorabake {

// By default, the CPU alone.
struct Backend {
  std::optional<DeviceInfo> device;  // computes the patches' graphs; nothing: the CPU's tuned kernels
  bool allows_fused_kernel = false;  // for the tensors that lie in CUDA memory, whatever the device

  std::string name() const { return device ? device->name : "cpu"; }
};

// `asked` is "auto", "cpu", a backend or a device. "auto" computes where the weights lie: it takes no device for the
// host's weights, since none is measured to repay the transfers. Only "cpu" rules out the fused kernel. Throws if what
// is asked for is not there.
Backend choose_backend(const std::string& asked);

}  // namespace lorabake
