// From the name of a backend to a device. ggml starts every GPU driver that it was built with when it is first asked
// about devices, so nothing here asks until a device may be used.
#pragma once

#include <ggml-backend.h>

#include <optional>
#include <string>
#include <vector>

#include "adapter/lora_model.h"

namespace lorabake {

struct DeviceInfo {
  ggml_backend_dev_t handle = nullptr;
  std::string backend;  // "cuda"
  std::string name;     // "cuda0"
  std::string description;
};

struct BackendInfo {
  std::string name;
  std::string flag;  // the CMake option that builds it
  bool is_built = false;
  std::vector<DeviceInfo> devices;
};

// All but the CPU.
std::vector<BackendInfo> list_backends();

// `asked` is "auto", "cpu", a backend or a device. Nothing means the CPU. Throws if what is asked for is not there.
std::optional<DeviceInfo> choose_device(const std::string& asked, const LoraModel& model, int threads);

}  // namespace lorabake
