// Fused attention that is stored either as all q, all k, all v ("stacked"), or as q, k, v for each head.
#pragma once

#include "families/diffusion/parts.h"
#include "families/hints.h"
#include "layout/layout.h"

namespace lorabake::families {

// `targets`, which take the model to be stacked, where they really lie; and those for adapters of other orders.
std::vector<Target> in_both_orders(std::vector<Target> targets, const Part& part, const ModelView& view,
                                   const Hints& hints);

// Whether the model is taken to be stacked, as every published single file is, with nothing in it to show that.
bool is_order_assumed(const ModelView& view);
// Throws if only the model's config shows its order, for an output that has none.
void check_order_needs_no_config(const ModelView& view);

}  // namespace lorabake::families
