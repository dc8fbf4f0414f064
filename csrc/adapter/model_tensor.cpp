#include "adapter/model_tensor.h"

#include <algorithm>

namespace lorabake {

bool ModelTensor::is_replaced() const {
  return std::ranges::any_of(patches, [](const AppliedPatch& each) { return each.bound->patch.replaces; });
}

std::set<size_t> ModelTensor::adapters() const {
  std::set<size_t> result;
  for (const AppliedPatch& applied : patches) result.insert(applied.bound->adapter);
  return result;
}

}  // namespace lorabake
