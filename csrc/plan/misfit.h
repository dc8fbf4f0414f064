// What to tell the user about an adapter that does not fit its model: one cause, one count, one remedy.
#pragma once

#include "plan/bound.h"

namespace lorabake {

// Throws if some of its keys land nowhere, unless the user skips those and enough others land. `merged_elsewhere`
// counts the keys that another run puts into another model.
void check_fit(const Bound& bound, size_t adapter, bool skips_unmatched, size_t merged_elsewhere = 0);

}  // namespace lorabake
