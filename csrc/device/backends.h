// From the name of a backend to a device. ggml starts every GPU driver that it was built with when it is first asked
// about devices, so nothing here asks until a device may be used.
#pragma once

#include <ggml-backend.h>

#include <string>
#include <vector>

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

// Every backend but the CPU, built or not, in the order that "auto" prefers them.
std::vector<BackendInfo> list_backends();

// The device that `asked` names, such as "cuda1", or a backend's first. Throws if it is not there.
DeviceInfo find_device(const std::string& asked);

}  // namespace lorabake
