#include "merge/backend.h"

#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/error.h"

namespace lorabake {
namespace {

struct KnownBackend {
  const char* name;
  const char* registered_as;
  const char* flag;
};

// In the order that `auto` prefers them.
constexpr KnownBackend kBackends[] = {
    {"cuda", "CUDA", "GGML_CUDA"},
    {"metal", "MTL", "GGML_METAL"},
    {"vulkan", "Vulkan", "GGML_VULKAN"},
    {"rpc", "RPC", "GGML_RPC"},
};

// Estimated, not measured. A core does about 32 multiply-adds in a nanosecond. A device's result costs a core about
// 4 ns a weight to fetch and place, and the bus, which all threads share, about 1 ns.
constexpr double kMinMultiplyAdds = 128;
constexpr double kMultiplyAddsPerThread = 32;

void silence_ggml() {
#ifndef LORABAKE_SHARED_GGML  // otherwise the log is the host's
  static std::once_flag once;
  std::call_once(once, [] { ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr); });
#endif
}

// ggml's RPC backend has no devices of its own. The tests give it a server's.
ggml_backend_reg_t rpc_server(ggml_backend_reg_t rpc) {
  const char* endpoint = std::getenv("LORABAKE_RPC_SERVER");
  if (endpoint == nullptr) return nullptr;
  using Connect = ggml_backend_reg_t (*)(const char*);
  const auto connect = reinterpret_cast<Connect>(ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
  return connect == nullptr ? nullptr : connect(endpoint);
}

BackendInfo describe(const KnownBackend& known) {
  silence_ggml();
  ggml_backend_reg_t registered = ggml_backend_reg_by_name(known.registered_as);
  BackendInfo backend = {known.name, known.flag, registered != nullptr, {}};
#ifdef GGML_USE_VULKAN  // which does not register without a driver
  backend.is_built = backend.is_built || backend.name == "vulkan";
#endif
  if (registered != nullptr && backend.name == "rpc") registered = rpc_server(registered);
  for (size_t i = 0; registered != nullptr && i < ggml_backend_reg_dev_count(registered); ++i) {
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(registered, i);
    backend.devices.push_back({device, known.name, text(known.name, i), ggml_backend_dev_description(device)});
  }
  return backend;
}

// Of the products in a patch's tuned route. LoKr's is one multiplication, and DoRA's norms stay on the CPU anyway.
double multiply_adds(const Patch& patch) {
  constexpr std::pair<std::string_view, int> kProducts[] = {{"LoHa", 2}, {"GLoRA", 3}, {"LoKr", 0}};
  int products = 1;
  for (const auto& [algorithm, count] : kProducts) {
    if (patch.algorithm.starts_with(algorithm)) products = count;
  }
  return static_cast<double>(products * patch.rank.value_or(0));
}

// On average, over the tensors that change.
double multiply_adds_per_weight(const LoraModel& model) {
  double work = 0;
  double weights = 0;
  for (const ModelTensor& stored : model.tensors()) {
    if (!stored.patches.empty()) weights += static_cast<double>(stored.rows() * stored.width);
    for (const AppliedPatch& applied : stored.patches) {
      const Placement& placement = applied.placement();
      work += multiply_adds(applied.bound->patch) *
              static_cast<double>(placement.rows.stored.size() * placement.columns.stored.size());
    }
  }
  return weights == 0 ? 0 : work / weights;
}

std::optional<DeviceInfo> choose_automatically(const LoraModel& model, int threads) {
  const double cores = threads > 0 ? threads : std::max(1U, std::thread::hardware_concurrency());
  if (multiply_adds_per_weight(model) < kMinMultiplyAdds + kMultiplyAddsPerThread * cores) return std::nullopt;
  for (const BackendInfo& backend : list_backends()) {
    if (!backend.devices.empty()) return backend.devices.front();
  }
  return std::nullopt;
}

DeviceInfo choose_from(const BackendInfo& backend, const std::string& asked) {
  if (!backend.is_built) {
    throw Error(code::kUnsupported, "this lorabake was built without the ", backend.name,
                " backend; build it with CMAKE_ARGS=\"-D", backend.flag, "=ON\", or use --backend cpu");
  }
  for (const DeviceInfo& device : backend.devices) {
    if (asked == backend.name || asked == device.name) return device;
  }
  throw Error(code::kUnsupported, "there is no ", asked,
              " device; check its driver and `lorabake --list-backends`, or use --backend cpu");
}

}  // namespace

std::vector<BackendInfo> list_backends() {
  std::vector<BackendInfo> backends;
  for (const KnownBackend& known : kBackends) backends.push_back(describe(known));
  return backends;
}

std::optional<DeviceInfo> choose_device(const std::string& asked, const LoraModel& model, int threads) {
  if (asked == "cpu") return std::nullopt;
  if (asked == "auto") return choose_automatically(model, threads);
  const std::string family = asked.substr(0, asked.find_last_not_of("0123456789") + 1);
  for (const KnownBackend& known : kBackends) {
    if (family == known.name) return choose_from(describe(known), asked);
  }
  throw Error(code::kInvalidArgument, "'", asked,
              "' is not a backend; choose auto, cpu, cuda, metal or vulkan, or a device such as cuda1");
}

}  // namespace lorabake
