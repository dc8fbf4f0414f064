// From a model's names, shapes and metadata to its layout.
//
// diffusion/ and language/ read the tables. `direct` gives any model its own names, `packed` reconciles fused and
// separate layers, `name_map` adds a user's description, and `targets` makes targets out of other targets. Only `hints`
// looks into an adapter's keys, and only language/ties has any of a model's bytes compared.
#pragma once

#include "families/model_layout.h"
#include "families/name_map.h"

namespace lorabake {

// `adapter_shapes` holds the keys of all the adapters that will be bound. They settle the sizes of packed parts where
// the model does not, and costly targets that none of them can reach are left out. With none, it serves any adapter.
ModelLayout build_layout(const Views& views, const Shapes& adapter_shapes, const families::NameMap* name_map = nullptr);

// The family that an adapter's keys and shapes are for, in words for people; empty if they do not show it.
std::string adapter_family(const Shapes& shapes);

}  // namespace lorabake
