// An adapter's key is a module, with its prefix, and a suffix that gives the tensor's role in it.
#pragma once

#include <string>
#include <string_view>

namespace lorabake {

struct Key {
  std::string module;
  std::string_view role;  // the suffix's one canonical spelling; empty if it has none that we know
};

Key parse_key(std::string_view key);

}  // namespace lorabake
