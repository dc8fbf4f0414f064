#include "device/spot_check.h"

#include <cmath>

#include "base/error.h"

namespace lorabake {
namespace {

constexpr int64_t kGraphsPerCheck = 64;
// Of the change's norm. A product whose operands keep ten bits is off by up to 2⁻¹⁰, and a graph may chain several.
constexpr double kTolerance = 0x1p-7;
// Of the weights' norm: a few of f32's last bits.
constexpr double kWeightTolerance = 0x1p-21;

}  // namespace

bool SpotChecks::is_due(const GraphKind& kind) {
  const std::scoped_lock lock(mutex_);
  const auto passed = graphs_since_first_pass_.find(kind);
  return passed == graphs_since_first_pass_.end() || ++passed->second % kGraphsPerCheck == 0;
}

void SpotChecks::record_pass(const GraphKind& kind) {
  const std::scoped_lock lock(mutex_);
  graphs_since_first_pass_.try_emplace(kind, 0);
}

void Comparison::check(const std::string& device, const std::string& subject) const {
  if (difference <= kTolerance * kTolerance * change + kWeightTolerance * kWeightTolerance * weights + allowance)
    return;
  const double share = std::sqrt(difference / change);
  const std::string amount = share < 1 ? text(std::ceil(100 * share), "% of the change") : "the whole change or more";
  throw Error(code::kIoError, device, " gives wrong numbers for ", subject, ": they differ from the CPU's by ", amount)
      .with(remedy::kCpuBackend)
      .with(remedy::kCheckDriver);
}

}  // namespace lorabake
