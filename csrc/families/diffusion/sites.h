// Reads a family's table against stored tensors: every spelling of every layer, with the rows where it lies.
#pragma once

#include "families/diffusion/parts.h"
#include "layout/layout.h"

namespace lorabake::families {

std::vector<Target> part_targets(const Part& part);
// A stored tensor as it is, under one name.
Target own_target(const std::string& name, const Shape& shape, const std::string& tensor);

}  // namespace lorabake::families
