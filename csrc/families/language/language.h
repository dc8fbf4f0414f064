// Language, vision and speech models, and any model of no known family.
#pragma once

#include "families/hints.h"
#include "families/model_layout.h"

namespace lorabake::families {

// Of a model, its mmproj file, or both.
ModelLayout language_layout(const std::vector<const ModelView*>& views, const Hints& hints);
// The sort of model that an adapter's keys are for, in words for people; empty if they do not show it.
std::string language_adapter_family(const Shapes& shapes);

}  // namespace lorabake::families
