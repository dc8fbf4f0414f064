#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "formats/header.h"

namespace lorabake {

// Named tensors and explicit scalings: all that the core needs of an adapter.
struct AdapterData {
  std::string name;
  std::vector<Tensor> tensors;
  std::map<std::string, double> scalings;  // by module: the whole factor, which beats any alpha tensor
  std::string scaling_source;              // where `scalings` came from
  std::string architecture;                // of an adapter in llama.cpp's format
};

// Reads llama.cpp's adapter format, or any trainer's keys in a GGUF container. Throws for one that cannot be merged.
AdapterData gguf_adapter(std::string name, const Header& header);

}  // namespace lorabake
