// A CUDA device on the host, for testing the kernel and all around it where there is no GPU.
//
// It exists while LORABAKE_EMULATE_CUDA holds the size of the largest allocation that is to succeed. A device address
// is a host address with kDeviceBit set, so code that follows one crashes, as it would with a real device. A stream is
// null or the address of a Stream. LORABAKE_EMULATE_CUDA_FAULT makes the kernel wrong: with "idle" it does nothing,
// with "rows" it leaves out the later half of the rows, and with "pieces" the last piece.

#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>

#include "base/hooks.h"
#include "device/cuda/kernel.h"
#include "device/cuda/runtime.h"

namespace lorabake::cuda {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54U;
constexpr std::align_val_t kAllocationAlignment{256};
constexpr int64_t kKernelStack = 8192;

// What a test can see of the device.
struct Stream {
  int64_t calls;
  int64_t stack_limit;
  int64_t launches_that_raised_it;
};

Stream* stream_of(Queue queue) { return static_cast<Stream*>(queue.stream); }

// Flips the bit: a host address that reaches the kernel crashes too.
template <class Element>
Element* flip_device_bit(Element* address) {
  return reinterpret_cast<Element*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);  // NOLINT(*-no-int-to-ptr)
}

bool is_on_device(const void* address) { return (reinterpret_cast<uintptr_t>(address) & kDeviceBit) != 0; }

const char* setting() { return std::getenv("LORABAKE_EMULATE_CUDA"); }

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("LORABAKE_EMULATE_CUDA_FAULT");
  return fault != nullptr && fault == name;
}

class Emulator final : public Runtime {
 public:
  std::optional<int> device_of(const void* address) const override {
    return is_on_device(address) ? std::optional(0) : std::nullopt;
  }

  void wait(Queue queue) const override {
    if (queue.stream != nullptr) __atomic_add_fetch(&stream_of(queue)->calls, 1, __ATOMIC_RELAXED);
  }

  void copy(Queue queue, void* to, const void* from, int64_t size) const override {
    wait(queue);
    std::memcpy(is_on_device(to) ? flip_device_bit(to) : to, is_on_device(from) ? flip_device_bit(from) : from, size);
  }

  void* allocate(Queue /*queue*/, int64_t size) const override {
    const char* limit = setting();
    if (limit == nullptr || size > std::strtoll(limit, nullptr, 10)) return nullptr;
    return flip_device_bit(::operator new(size, kAllocationAlignment));
  }

  void release(Queue /*queue*/, void* address) const noexcept override {
    ::operator delete(flip_device_bit(address), kAllocationAlignment);
  }

  bool run(Queue queue, const Launch& given) const override {
    wait(queue);
    Launch launch = given;
    launch.source = flip_device_bit(given.source);
    launch.destination = flip_device_bit(given.destination);
    launch.pieces = flip_device_bit(given.pieces);
    launch.factors = flip_device_bit(given.factors);
    launch.errors = flip_device_bit(given.errors);
    Stream* stream = stream_of(queue);
    if (stream != nullptr && __atomic_exchange_n(&stream->stack_limit, kKernelStack, __ATOMIC_RELAXED) < kKernelStack)
      ++stream->launches_that_raised_it;
    if (has_fault("idle")) return true;
    if (has_fault("rows")) launch.rows /= 2;
    if (has_fault("pieces")) --launch.piece_count;
    LORABAKE_ISA::dispatch(launch, [&launch]<class Geometry>(Geometry) {
      for (int block = 0; block < Geometry::block_count(launch); ++block) {
        for (int thread = 0; thread < LORABAKE_ISA::kBlockThreads; ++thread)
          Geometry::run_thread(launch, block, thread);
      }
    });
    return true;
  }

  int64_t stack_limit(Queue queue) const override {
    return queue.stream == nullptr ? 0 : stream_of(queue)->stack_limit;
  }

  void restore_stack_limit(Queue queue, int64_t limit) const noexcept override {
    if (queue.stream != nullptr) stream_of(queue)->stack_limit = limit;
  }
};

}  // namespace
}  // namespace lorabake::cuda

const lorabake::cuda::Runtime* lorabake::hooks::cuda_runtime() {
  static const cuda::Emulator emulator;
  return cuda::setting() == nullptr ? nullptr : &emulator;
}
