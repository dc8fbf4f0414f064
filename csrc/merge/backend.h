// Chooses where a run computes its deltas. The choice is made once, and `run` takes it as it is.
#pragma once

#include <optional>
#include <string>

#include "adapter/lora_model.h"
#include "device/backends.h"

namespace lorabake {

// By default, the CPU alone.
struct Backend {
  std::optional<DeviceInfo> device;  // computes the patches' graphs; nothing: the CPU's tuned kernels
  bool allows_fused_kernel = false;  // for the tensors that lie in CUDA memory, whatever the device

  std::string name() const { return device ? device->name : "cpu"; }
};

// `asked` is "auto", "cpu", a backend or a device. "auto" takes a device only if the patches cost enough to repay the
// transfers, beside `threads` on the CPU (0: all cores). Only "cpu" rules out the fused kernel. Throws if what is asked
// for is not there.
Backend choose_backend(const std::string& asked, const LoraModel& model, int threads);

}  // namespace lorabake
