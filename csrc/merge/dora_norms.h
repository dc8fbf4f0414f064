// DoRA's pass over a module's weights.
#pragma once

#include <vector>

#include "merge/placed_graph.h"

namespace lorabake {

// Whether the patch is a DoRA whose norms are each within one stored row, and so need no pass of their own.
bool has_norms_in_rows(const BoundPatch& bound);

// magnitude / ‖W + D‖ for each row of the module, or for each column, where `inner` is the additive patch D.
std::vector<float> dora_factors(const PlacedGraph& inner, const DoraMagnitude& magnitude, const Matrix& magnitudes);

}  // namespace lorabake
