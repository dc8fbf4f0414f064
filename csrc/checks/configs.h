// Strangers' configs: JSON objects as Python reads them. Every fault of their content is `invalid_config`.
#pragma once

#include <string>
#include <string_view>

#include "base/limits.h"
#include "formats/value.h"

namespace lorabake {

// An upper bound, found without parsing: each value follows a comma or an opening bracket.
int64_t count_values(std::string_view json);

// The bytes of a config's file.
std::string read_config_bytes(const std::string& path, int64_t most_bytes = limit::kConfigFile.most);
// The same in UTF-8, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.
std::string config_text(std::string_view content, const std::string& label);
Value parse_config(std::string_view json, const std::string& label, int64_t most_values = limit::kJsonValues.most);

}  // namespace lorabake
