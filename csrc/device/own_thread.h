// CUDA's current device belongs to the thread, and ggml changes it and leaves it so. The caller's must stay as it was.
#pragma once

#include <functional>

namespace lorabake {

// Says that lorabake started this thread, so that nobody relies on its current device.
void mark_own_thread();
bool is_own_thread();

// Calls `work` on a new thread, waits for it, and rethrows what it throws. If no thread can start, it runs on this one.
void call_on_own_thread(const std::function<void()>& work);

}  // namespace lorabake
