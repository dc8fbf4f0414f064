#pragma once

#include "device/cuda/stack_guard.h"
#include "merge/job.h"

namespace lorabake::cuda {

// Merges a tensor on the device that holds it, with the fused kernel, and returns the job that reports it. Null, with
// the input as it was, if the kernel cannot do the task or the device has no room. Throws if a sample of the result
// is not the CPU's.
std::unique_ptr<Job> fused_job(const Task& task, const RunContext& context, StackGuard& stacks);

}  // namespace lorabake::cuda
