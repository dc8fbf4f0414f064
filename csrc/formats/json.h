#pragma once

#include <string>
#include <string_view>

#include "formats/value.h"

namespace lorabake {

// Strict JSON in UTF-8. A repeated key is an error, since readers disagree on which one counts.
Value parse_json(std::string_view document, const std::string& label);

bool is_utf8(std::string_view bytes);

}  // namespace lorabake
