// Merging into weights that are stored divided by a scale, which lies in a tensor beside them.
#pragma once

#include "models/view.h"

namespace lorabake {

// Throws if the scale of a weight that is to change is more than a quantizer's.
void check_scale_is_plain(const std::string& gguf_architecture, const std::string& weight, const std::string& scale);

// Whether a merge can outgrow this type's range, so that the scale must be raised first.
bool may_outgrow(const Type& type);
// The scale's values, each raised if the result's peak under it would overflow `type`. That is by a power of two, so
// that the stored values stay on their grid.
std::vector<float> raised_scale(std::vector<float> values, const std::vector<float>& peaks, const Type& type);

}  // namespace lorabake
