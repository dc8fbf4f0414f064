#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "formats/header.h"

namespace lorabake {

// Named tensors and explicit scales: all that the core needs of an adapter.
struct AdapterData {
  std::string name;
  std::vector<Tensor> tensors;
  std::map<std::string, double> scales;  // by module: the whole factor, which beats any alpha tensor
  std::string scale_source;              // where `scales` came from
  std::string architecture;              // of an adapter in llama.cpp's format
};

// llama.cpp's adapter format, or any dialect's keys in a GGUF container.
AdapterData gguf_adapter(std::string name, const Header& header);

}  // namespace lorabake
