// The checks of an adapter for a front end that applies no config, as the C library: it must know an adapter that
// needs one.
#pragma once

#include <string>
#include <vector>

#include "adapter/adapter_data.h"
#include "base/error.h"

namespace lorabake {

// Throws unless the tensors alone say what to merge, and at what scale. `path` is the adapter's file, or empty where no
// config can lie beside it. Applies its header, makes the checks of adapter_scales.h, and returns their warnings.
std::vector<Warning> check_stands_alone(AdapterData& adapter, const Value& metadata, const std::string& path);

}  // namespace lorabake
