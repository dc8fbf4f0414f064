// Long computations stop soon after they are cancelled, without a flag in every signature.
#pragma once

#include <functional>

namespace lorabake {

// While one lives, `cancellation_point` on its thread calls `check`, which cancels by throwing.
class CancellationScope {
 public:
  explicit CancellationScope(std::function<void()> check);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

 private:
  std::function<void()> check_;
  const std::function<void()>* outer_;
};

// Throws if the work is cancelled. It belongs in every loop that can run for a tenth of a second.
void cancellation_point();

// Wraps a costly `check`, so that it runs at most ten times a second, and first after a tenth of a second.
std::function<void()> throttle(std::function<void()> check);

}  // namespace lorabake
