// Types that can only be rounded to nearest may lose an adapter. A trial on some rows finds out before the merge.
#pragma once

#include "merge/task.h"
#include "plan/bound.h"

namespace lorabake {

// `wanted`, or llama-quantize's substitute for it if the rows do not fit its blocks.
const Type& fitting_type(const Shape& shape, const Type& wanted);
// A merged tensor's type where `wanted` is asked for. One that is as wide already stays, as BF16 does in
// llama-export-lora.
const Type& widened(const Shape& shape, const Type& own, const Type& wanted);

// Throws if such a type would lose an adapter, and names the smallest type that keeps it. `tasks` are the whole
// output's.
void check_coarse_types(const Bound& bound, const std::vector<Task>& tasks, RunOptions options);

}  // namespace lorabake
