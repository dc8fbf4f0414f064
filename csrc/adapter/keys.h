// An adapter's key is a module, with its prefix, and a suffix that says which of the module's tensors it is.
#pragma once

#include <string>
#include <string_view>

namespace lorabake {

struct Key {
  std::string module;
  std::string_view suffix;  // in its canonical spelling; empty if it has none that we know
};

// Splits a key in any trainer's spelling. One without a known suffix is all module.
Key parse_key(std::string_view key);

}  // namespace lorabake
