#include "device/cuda/stack_guard.h"

#include <algorithm>
#include <map>
#include <mutex>

namespace lorabake::cuda {
namespace {

struct Watched {
  int guards = 0;
  int64_t limit = 0;  // as the first of them found it
};

std::mutex mutex;
std::map<int, Watched> devices;

}  // namespace

StackGuard::~StackGuard() {
  if (queues_.empty()) return;
  const std::scoped_lock lock(mutex);
  for (const Queue queue : queues_) {
    Watched& device = devices[queue.device];
    if (--device.guards == 0) runtime().restore_stack_limit(queue, device.limit);
  }
}

void StackGuard::watch(Queue queue) {
  const std::scoped_lock lock(mutex);
  if (std::ranges::find(queues_, queue.device, &Queue::device) != queues_.end()) return;
  Watched& device = devices[queue.device];
  if (device.guards == 0) device.limit = runtime().stack_limit(queue);
  queues_.push_back(queue);
  ++device.guards;
}

}  // namespace lorabake::cuda
