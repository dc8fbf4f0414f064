// Looking at the paths of inputs, which are UTF-8 (or, on POSIX, any bytes). Links are followed, and nothing throws.
#pragma once

#include <optional>
#include <string>

#include "base/names.h"

namespace lorabake::paths {

// Without separators at its end.
std::string trimmed(const std::string& path);
// "." for a bare name.
std::string parent(const std::string& path);
std::string child(const std::string& folder, const std::string& name);
std::string name(const std::string& path);
// The name up to its last dot, and the rest in lower case.
std::string stem(const std::string& path);
std::string suffix(const std::string& path);

// Without "." and "..", and with forward slashes. Links stay: the hub's cache links to hashes.
std::string absolute(const std::string& path);
// Whether it is that folder or lies below it, once links are resolved.
bool is_inside(const std::string& path, const std::string& folder);

bool exists(const std::string& path);
bool is_file(const std::string& path);  // a regular one
bool is_folder(const std::string& path);
// Sorted. Nothing if it cannot be listed.
std::optional<Names> names_in(const std::string& folder);

}  // namespace lorabake::paths
