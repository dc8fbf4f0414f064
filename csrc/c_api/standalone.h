// The C library reads no configs, so it must know an adapter that needs one. python/lorabake/adapters/ reads them.
#pragma once

#include <string>
#include <vector>

#include "adapter/adapter_data.h"

namespace lorabake::c_api {

// Throws unless the tensors alone say what to merge, and at what scale. `path` is empty where no config can lie beside
// them. Returns what the user should be warned of.
std::vector<std::string> check_stands_alone(const AdapterData& adapter, const Value& metadata, const std::string& path);

}  // namespace lorabake::c_api
