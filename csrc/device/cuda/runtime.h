// All that lorabake asks of CUDA. runtime.cu implements it, and the tests have an emulator.
#pragma once

#include <cstdint>
#include <optional>

#include "device/cuda/launch.h"

namespace lorabake::cuda {

struct Queue {
  int device;
  void* stream;  // a cudaStream_t
};

// Any thread may call. Each call takes its turn on the stream, and returns when it is done.
class Runtime {
 public:
  Runtime() = default;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime() = default;

  // The device that holds an address, or nothing for the host's memory.
  virtual std::optional<int> device_of(const void* address) const = 0;
  virtual void wait(Queue queue) const = 0;
  // Copies bytes. Either side may be the host's.
  virtual void copy(Queue queue, void* to, const void* from, int64_t size) const = 0;
  // Null if there is no room.
  virtual void* allocate(Queue queue, int64_t size) const = 0;
  virtual void release(Queue queue, void* address) const noexcept = 0;
  // Runs the fused kernel. False, with nothing written, if there is no memory for the threads' stacks.
  virtual bool run(Queue queue, const Launch& launch) const = 0;
  // The bytes of stack that the device keeps for each thread, which `run` may raise.
  virtual int64_t stack_limit(Queue queue) const = 0;
  virtual void restore_stack_limit(Queue queue, int64_t limit) const noexcept = 0;
};

// Whether this build has CUDA.
bool is_built();
// The runtime to use. Throws in a build without CUDA.
const Runtime& runtime();

// Defined only in a build with CUDA.
const Runtime& device_runtime();

}  // namespace lorabake::cuda
