#pragma once

#include <vector>

#include "merge/task.h"

namespace lorabake {

// Does the tasks on all threads. Whatever can be refused from types and shapes is refused before the first byte is
// written. The bytes do not depend on the number of threads.
RunResult run(const LoraModel& model, std::vector<Task> tasks, const RunOptions& options);

}  // namespace lorabake
