// Adapters and models that are easily taken for one another, as far as the families' tables tell.
#pragma once

#include <set>

#include "families/model_layout.h"
#include "models/view.h"

namespace lorabake::families {

// Whether the adapter's keys show another family. Only those for image and video models can show one.
bool is_for_another_family(const Shapes& adapter, const ModelLayout& layout);
// The likely reason why this key does not fit, if the family's table has one. Otherwise empty.
std::string misfit_note(const std::string& key, const ModelLayout& layout);

// Of an adapter that looks like another family's, or whose name gives another noise level than a model's among the
// `roles` that it changes.
Warnings adapter_mixups(const std::string& name, const Shapes& adapter, const std::set<std::string>& roles,
                        const ModelLayout& layout, const Views& views);
// Of a row order that is only assumed, of a model that is named for the other noise level, and of a high-noise model
// that stays as it is. `changed` has the changed tensors' names, by role.
Warnings model_mixups(const ByName<Names>& changed, const ModelLayout& layout, const Views& views);

}  // namespace lorabake::families
