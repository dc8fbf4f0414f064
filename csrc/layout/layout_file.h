// A layout as JSON. docs/embedding.md has the format.
#pragma once

#include "layout/layout.h"

namespace lorabake {

// Validates all that can be without the model: every index lies within its module.
Layout parse_layout(std::string_view json, const std::string& label);
// The same, within the limits for a stranger's file.
Layout read_layout(const Source& file);

std::string layout_json(const Layout& layout);

}  // namespace lorabake
