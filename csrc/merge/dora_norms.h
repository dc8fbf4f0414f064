// DoRA's pass over a module's weights.
#pragma once

#include <vector>

#include "merge/placed_graph.h"

namespace lorabake {

// magnitude / ‖W + D‖ for each row of the module, or for each column, where `inner` is the additive patch D.
std::vector<float> dora_factors(const PlacedGraph& inner, const DoraMagnitude& magnitude, const Matrix& magnitudes);

}  // namespace lorabake
