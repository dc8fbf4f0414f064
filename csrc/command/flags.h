// The command line.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "command/adapter_syntax.h"

namespace lorabake::command {

using Arguments = std::vector<std::string>;

struct Flags {
  std::vector<std::pair<std::string, std::string>> models;  // each role, with its path
  Choices adapters;
  std::string output;
  std::optional<std::string> imatrix;
  std::string backend;
  int32_t rounding = 0;
  int32_t threads = 0;
  bool overwrite = false;
  bool skips_unmatched = false;
  bool is_quiet = false;
};

extern const char* const kHelp;

Flags parse_flags(const Arguments& arguments);
// A message of the library, with flags in place of the options that it names.
std::string with_flags(std::string message);

}  // namespace lorabake::command
