// Values as text: for headers, and for messages.
#pragma once

#include <string>

#include "formats/value.h"

namespace lorabake {

enum class Spacing : uint8_t { kTight, kLoose };

// In ASCII, as Python's `json.dumps` writes it. A byte that is no UTF-8 becomes U+FFFD.
std::string to_json(const Value& value, Spacing spacing = Spacing::kTight);
// The same for a message, cut short if it is long.
std::string quoted(const Value& value);
std::string quoted_name(std::string_view name);
// As Python's `str` gives a string, a number or a constant. Anything else is JSON.
std::string as_python_text(const Value& value);

// The double that is written as briefly as this float can be: 0.8 for 0.8f.
double as_written(float number);

}  // namespace lorabake
