#include "merge/backend.h"

#include <thread>

namespace lorabake {
namespace {

// The cost of a weight from which a device pays off; estimated, not measured.
// A core does about 32 multiply-adds in a nanosecond. A device's result costs a core about
// 4 ns a weight to fetch and place, and the bus, which all threads share, about 1 ns.
constexpr double kMinMultiplyAdds = 128;
constexpr double kMultiplyAddsPerThread = 32;

// The patches' mean cost, over the tensors that change.
double multiply_adds_per_weight(const LoraModel& model) {
  double work = 0;
  double weights = 0;
  for (const ModelTensor& stored : model.tensors()) {
    if (!stored.patches.empty()) weights += static_cast<double>(stored.rows() * stored.width);
    for (const AppliedPatch& applied : stored.patches) {
      const Placement& placement = applied.placement();
      work += static_cast<double>(applied.bound->patch.multiply_adds) *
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

}  // namespace

Backend choose_backend(const std::string& asked, const LoraModel& model, int threads) {
  if (asked == "cpu") return {};
  return {.device = asked == "auto" ? choose_automatically(model, threads) : find_device(asked),
          .allows_fused_kernel = true};
}

}  // namespace lorabake
