// What a plan does to each tensor, scales included.
#pragma once

#include "c_api/handles.h"

namespace lorabake::c_api {

// Fills in the plan's tasks and scales. Throws if a result cannot be written, or would lose the change.
void add_tasks(Plan& plan);

// The tensors whose weights the change of this one takes, itself first.
std::vector<size_t> tensors_read_by(const Plan& plan, size_t tensor);

RunOptions run_options(const Plan& plan, const lorabake_run_options& given);

// Tasks for some tensors of a plan, in their order.
class Work {
 public:
  // Raises the scales that fp8 results would outgrow, which takes a pass over those weights.
  Work(const Plan& plan, const std::vector<size_t>& tensors, const RunOptions& options);

  // Where a tensor's result goes. Any other is computed and dropped.
  void direct(size_t tensor, const std::shared_ptr<Sink>& sink, int64_t offset);
  const std::vector<Task>& tasks() const { return tasks_; }

 private:
  const Plan& plan_;
  std::vector<Task> tasks_;
  std::map<size_t, size_t> places_;                // in `tasks_`, by tensor
  std::map<size_t, std::vector<uint8_t>> raised_;  // the new bytes of scale tensors
};

}  // namespace lorabake::c_api
