#pragma once

#include <functional>

#include "base/types.h"

namespace lorabake {

// Before it first writes one of the types IQ1 to IQ3, ggml builds a table. That takes up to twenty seconds, under a
// lock that graphs need too, and cannot be stopped. So it is done here on a thread of its own, while `report` is called
// ten times a second. If that throws, the thread is left to finish alone where `may_abandon`, and otherwise waited for.
void build_codebook(const Type& type, const std::function<void()>& report, bool may_abandon);

}  // namespace lorabake
