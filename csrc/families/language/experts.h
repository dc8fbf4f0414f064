// A layer's experts, stored in one of four ways and adapted in any of them.
//
//   separate   experts.N.gate_proj.weight                                [out, in]
//   paired     experts.N.gate_up_proj.weight                             [2·out, in], gate rows first
//   stacks     switch_mlp.gate_proj.weight (GGUF and MLX)                [experts, out, in]
//   fused      experts.gate_up_proj, experts.down_proj (transformers)    [experts, 2·out, in], gate rows first
#pragma once

#include "families/hints.h"
#include "families/targets.h"

namespace lorabake::families {

// Whether fused experts are [experts, in, out]. The two shapes of a layer always tell; nothing without a pair.
std::optional<bool> are_experts_transposed(const Parameters& parameters);
// Transposes every matrix of every stack.
void transpose_stacks(Parameters& parameters);
// Adds the experts in each way that an adapter may reach them. All ways would be tens of thousands of targets.
void add_experts(Parameters& parameters, const Hints& hints, bool is_alternating);

}  // namespace lorabake::families
