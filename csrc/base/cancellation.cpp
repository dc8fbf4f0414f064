#include "base/cancellation.h"

#include <chrono>
#include <utility>

namespace lorabake {
namespace {

thread_local const std::function<void()>* current_check = nullptr;

}  // namespace

CancellationScope::CancellationScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(current_check, &check_)) {}

CancellationScope::~CancellationScope() { current_check = outer_; }

void cancellation_point() {
  if (current_check != nullptr) (*current_check)();
}

std::function<void()> throttle(std::function<void()> check) {
  using Clock = std::chrono::steady_clock;
  return [check = std::move(check), last = Clock::now()]() mutable {
    if (Clock::now() - last < std::chrono::milliseconds(100)) return;
    check();
    last = Clock::now();
  };
}

}  // namespace lorabake
