// The metadata that an output must not inherit from its base.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "formats/header.h"

namespace lorabake::output {

// A hash of the base's tensors, by which model managers would take the output for the base.
inline constexpr std::array<std::string_view, 1> kStaleKeys = {"modelspec.hash_sha256"};

// The bytes that precede the tensors' data, without the stale keys. The data follows them as it is.
std::string header_without_stale_keys(const Header& header);

}  // namespace lorabake::output
