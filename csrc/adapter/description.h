// What an adapter holds, without a model.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "adapter/adapter_data.h"

namespace lorabake {

struct ModuleInfo {
  std::string module;
  std::vector<std::string> keys;
  std::string algorithm;  // empty if the keys make no patch
  std::string problem;    // why they make none
  std::optional<int64_t> rank;
  std::optional<float> scaling;
  std::string scaling_source;
  std::optional<double> change_rms;  // of the scaled delta, unless it depends on the base or is costly
};

// Describes each module. `measure` reads the factors, for `change_rms`.
std::vector<ModuleInfo> describe(const AdapterData& adapter, bool measure);

}  // namespace lorabake
