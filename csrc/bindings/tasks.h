// A run, as Python describes it.
#pragma once

#include "bindings/bindings.h"
#include "merge/task.h"

namespace lorabake::bindings {

// Python names a task's tensor; the model that runs it knows its index.
struct NamedTask {
  std::string role;
  std::string name;
  Task task;
};

std::vector<Task> tasks_for(const LoraModel& model, const std::vector<NamedTask>& named);
Rounding rounding_named(const std::string& word);
// They refer to `progress`, a function or None. Ctrl-C cancels the run.
RunOptions run_options(const std::string& rounding, int threads, const py::object& progress);

}  // namespace lorabake::bindings
