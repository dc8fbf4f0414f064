// Arguments are UTF-8, as the library's paths are.
#pragma once

#include <filesystem>
#include <string>

namespace lorabake::command {

inline std::filesystem::path path_of(const std::string& name) { return std::u8string(name.begin(), name.end()); }

inline std::string name_of(const std::filesystem::path& path) {
  const std::u8string name = path.u8string();
  return {name.begin(), name.end()};
}

inline std::filesystem::file_status status_of(const std::string& name) {
  std::error_code unreadable;
  return std::filesystem::status(path_of(name), unreadable);
}

}  // namespace lorabake::command
