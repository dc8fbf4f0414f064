#pragma once

#include <functional>

#include "base/types.h"

namespace lorabake {

// Has ggml build the table that it needs to write one of the types IQ1 to IQ3, and calls `report` ten times a second
// meanwhile. Does nothing for other types.
//
// Building takes up to twenty seconds, under a lock that graphs need too, and cannot be stopped, so it has a thread of
// its own. If `report` throws, the thread is left to finish alone where `may_abandon`, and otherwise waited for.
void build_codebook(const Type& type, const std::function<void()>& report, bool may_abandon);

}  // namespace lorabake
