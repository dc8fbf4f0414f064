// Warns where an adapter names another language model than the one that it is merged into.
//
// Names are compared as sets of words, without those that only say how a model is stored or who mirrors it. A file or
// folder can be called anything, so its name counts against the adapter only if it shows a size and the same family.
#pragma once

#include "trainers/opened.h"

namespace lorabake {

Warnings other_base_warnings(const OpenedAdapter& adapter, const Views& views);

}  // namespace lorabake
