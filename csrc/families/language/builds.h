// Parameters that a GGUF holds in some other way than as rows of one tensor.
#pragma once

#include "families/targets.h"

namespace lorabake::families {

// The parameter that these tensors were made from, by the name that a table gives to the way. Throws `SizeError`.
TargetPtr named_build(std::string_view name, const Targets& parts);

}  // namespace lorabake::families
