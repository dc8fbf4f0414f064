// What a trainer's record in the header settles, where an adapter's tensors alone would be read in another way.
#pragma once

#include <string>
#include <vector>

#include "adapter/adapter_data.h"
#include "base/error.h"
#include "formats/value.h"

namespace lorabake {

// Gives the adapter the scalings and markers that follow from its header, and returns the doubts that remain. A module
// that has a scaling already keeps it.
std::vector<Warning> apply_header(AdapterData& adapter, const std::string& label, const Value& metadata);

}  // namespace lorabake
