// CUDA memory as a source and a sink, through which a run works on a device's tensors.
#pragma once

#include <atomic>
#include <memory>

#include "base/io.h"
#include "device/cuda/runtime.h"

namespace lorabake::cuda {

// The stream that the caller uses, which may change from one run to the next.
struct Stream {
  std::atomic<void*> handle = nullptr;
};

// Some of a caller's device memory. `owner` keeps it alive.
class Memory {
 public:
  // Throws if the address is not a device's.
  Memory(const void* address, int64_t size, std::shared_ptr<const Stream> stream, std::shared_ptr<void> owner);

  uint8_t* address() const { return address_; }
  int64_t size() const { return size_; }
  Queue queue() const { return {device_, stream_->handle}; }

 private:
  uint8_t* address_;
  int64_t size_;
  int device_;
  std::shared_ptr<const Stream> stream_;
  std::shared_ptr<void> owner_;
};

std::shared_ptr<Source> source(Memory memory, std::string label);
std::shared_ptr<Sink> sink(Memory memory);

// The memory behind a source or a sink, or null if it is not CUDA's.
const Memory* memory_of(const Source& source);
const Memory* memory_of(const Sink& sink);

}  // namespace lorabake::cuda
