// Stored tensors to which a change cannot simply be added. The Python package merges into most of them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/header.h"

namespace lorabake::c_api {

// The reason and the remedy, by tensor. `path` is the model's file, or empty. A layout knows which tables are tied and
// which layers are transposed; without one, every tensor that may be so is refused.
std::map<std::string, std::string> refused_tensors(const std::vector<Tensor>& tensors, const Value& metadata,
                                                   const std::string& path, bool has_layout);

}  // namespace lorabake::c_api
