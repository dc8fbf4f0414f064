#include "device/backends.h"

#include "base/error.h"
#include "base/hooks.h"
#include "device/ggml_log.h"
#include "device/own_thread.h"

namespace lorabake {
namespace {

struct KnownBackend {
  const char* name;
  const char* registered_as;
  const char* flag;
};

constexpr KnownBackend kBackends[] = {
    {"cuda", "CUDA", "GGML_CUDA"},
    {"metal", "MTL", "GGML_METAL"},
    {"vulkan", "Vulkan", "GGML_VULKAN"},
    {"rpc", "RPC", "GGML_RPC"},
};

// Starts ggml's drivers, once. Returns the errors of those that could not start, as take_ggml_errors gives them.
const std::string& start_drivers() {
  static const std::string errors = [] {
    capture_ggml_log();
    call_on_own_thread([] { ggml_backend_reg_count(); });
    return take_ggml_errors();
  }();
  return errors;
}

BackendInfo describe(const KnownBackend& known) {
  start_drivers();
  ggml_backend_reg_t registered = ggml_backend_reg_by_name(known.registered_as);
  BackendInfo backend = {known.name, known.flag, registered != nullptr, {}};
#ifdef GGML_USE_VULKAN  // which does not register without a driver
  backend.is_built = backend.is_built || backend.name == "vulkan";
#endif
  if (registered != nullptr && backend.name == "rpc") registered = hooks::rpc_server(registered);
  for (size_t i = 0; registered != nullptr && i < ggml_backend_reg_dev_count(registered); ++i) {
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(registered, i);
    backend.devices.push_back({device, known.name, text(known.name, i), ggml_backend_dev_description(device)});
  }
  return backend;
}

DeviceInfo device_of(const BackendInfo& backend, const std::string& asked) {
  if (!backend.is_built) {
    throw Error(code::kUnsupported, "this lorabake was built without the ", backend.name,
                " backend; build it with CMAKE_ARGS=\"-D", backend.flag, "=ON\" to have it")
        .with(remedy::kCpuBackend);
  }
  for (const DeviceInfo& device : backend.devices) {
    if (asked == backend.name || asked == device.name) return device;
  }
  throw Error(code::kUnsupported, "there is no ", asked, " device", backend.devices.empty() ? start_drivers() : "")
      .with(remedy::kCheckDriver)
      .with(remedy::kCpuBackend);
}

}  // namespace

std::vector<BackendInfo> list_backends() {
  std::vector<BackendInfo> backends;
  for (const KnownBackend& known : kBackends) backends.push_back(describe(known));
  return backends;
}

DeviceInfo find_device(const std::string& asked) {
  const std::string family = asked.substr(0, asked.find_last_not_of("0123456789") + 1);
  for (const KnownBackend& known : kBackends) {
    if (family == known.name) return device_of(describe(known), asked);
  }
  throw Error(code::kInvalidArgument, "'", asked,
              "' is not a backend; choose auto, cpu, cuda, metal or vulkan, or a device such as cuda1");
}

}  // namespace lorabake
