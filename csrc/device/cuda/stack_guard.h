// The driver enlarges every thread's stack for a launch that needs it, and keeps that memory: for K-quants, gigabytes.
#pragma once

#include <vector>

#include "device/cuda/runtime.h"

namespace lorabake::cuda {

// Sets the stack limit of each watched device back to what it was, once no guard watches that device. Setting it waits
// for the whole device, so one guard serves all the launches of a run.
class StackGuard {
 public:
  StackGuard() = default;
  StackGuard(const StackGuard&) = delete;
  StackGuard& operator=(const StackGuard&) = delete;
  ~StackGuard();

  // Call it before a launch, on any thread.
  void watch(Queue queue);

 private:
  std::vector<Queue> queues_;  // one for each device
};

}  // namespace lorabake::cuda
