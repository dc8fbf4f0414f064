#pragma once

#include "merge/job.h"

namespace lorabake {

// A job that rounds with error feedback. Null unless the task has Hessians, and is rounded by `auto` into a block type
// that has a codec.
std::unique_ptr<Job> feedback_job(const Task& task, const RunContext& context);

}  // namespace lorabake
