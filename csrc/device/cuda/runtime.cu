// The only code that needs CUDA.

#include <cuda_runtime.h>

#include "base/error.h"
#include "device/cuda/kernel.h"
#include "device/cuda/runtime.h"
#include "device/own_thread.h"

namespace lorabake::cuda {
namespace {

template <class Geometry>
__global__ void __launch_bounds__(LORABAKE_ISA::kBlockThreads) lorabake_merge(const Launch launch) {
  Geometry::run_thread(launch, static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
}

// A failure also stays behind as the thread's last error, where the host's own checks would find it.
bool failed(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status != cudaSuccess;
}

void check(cudaError_t status, const char* action) {
  if (!failed(status)) return;
  const bool is_absent = status == cudaErrorNoDevice || status == cudaErrorInsufficientDriver ||
                         status == cudaErrorStubLibrary || status == cudaErrorNoKernelImageForDevice;
  const std::string_view otherwise = status == cudaErrorMemoryAllocation ? code::kOutOfMemory : code::kIoError;
  throw Error(is_absent ? code::kUnsupported : otherwise, "CUDA cannot ", action, ": ", cudaGetErrorString(status));
}

// Selects a queue's device for a scope, and restores the one before, since the thread may be the caller's. Selecting a
// device starts it and takes some of its memory, so the workers are not put back on device 0, which they never chose.
class DeviceGuard {
 public:
  explicit DeviceGuard(Queue queue) : stream(static_cast<cudaStream_t>(queue.stream)) {
    check(cudaGetDevice(&before_), "find a device");
    check(cudaSetDevice(queue.device), "select the weights' device");
    is_moved_ = before_ != queue.device && (before_ != 0 || !is_own_thread());
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (is_moved_) failed(cudaSetDevice(before_));
  }

  const cudaStream_t stream;

 private:
  int before_ = 0;
  bool is_moved_ = false;
};

class DeviceRuntime final : public Runtime {
 public:
  std::optional<int> device_of(const void* address) const override {
    cudaPointerAttributes attributes = {};
    check(cudaPointerGetAttributes(&attributes, address), "find the weights");
    const bool is_on_device = attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged;
    return is_on_device ? std::optional(attributes.device) : std::nullopt;
  }

  void wait(Queue queue) const override {
    const DeviceGuard device(queue);
    check(cudaStreamSynchronize(device.stream), "finish the stream's work");
  }

  void copy(Queue queue, void* to, const void* from, int64_t size) const override {
    const DeviceGuard device(queue);
    check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, device.stream), "copy weights");
    check(cudaStreamSynchronize(device.stream), "copy weights");
  }

  void* allocate(Queue queue, int64_t size) const override {
    const DeviceGuard device(queue);
    void* address = nullptr;
    const cudaError_t status = cudaMallocAsync(&address, size, device.stream);
    if (failed(status) && (status == cudaErrorMemoryAllocation || status == cudaErrorNotSupported)) return nullptr;
    check(status, "allocate memory");
    return address;
  }

  void release(Queue queue, void* address) const noexcept override {
    try {
      const DeviceGuard device(queue);
      check(cudaFreeAsync(address, device.stream), "free memory");
    } catch (const std::exception&) {
      // Only a broken context refuses, and the next call reports that.
    }
  }

  bool run(Queue queue, const Launch& launch) const override {
    const DeviceGuard device(queue);
    cudaError_t status = cudaErrorInvalidValue;
    LORABAKE_ISA::dispatch(launch, [&](auto geometry) { status = start(geometry, launch, device.stream); });
    if (failed(status) && status == cudaErrorMemoryAllocation) return false;
    check(status, "start the fused kernel");
    check(cudaStreamSynchronize(device.stream), "run the fused kernel");
    return true;
  }

  int64_t stack_limit(Queue queue) const override {
    const DeviceGuard device(queue);
    size_t limit = 0;
    check(cudaDeviceGetLimit(&limit, cudaLimitStackSize), "read the stack limit");
    return static_cast<int64_t>(limit);
  }

  void restore_stack_limit(Queue queue, int64_t limit) const noexcept override {
    try {
      const DeviceGuard device(queue);
      if (stack_limit(queue) > limit) check(cudaDeviceSetLimit(cudaLimitStackSize, limit), "set the stack limit");
    } catch (const std::exception&) {
      // As in `release`.
    }
  }

 private:
  template <class Geometry>
  static cudaError_t start(Geometry /*geometry*/, Launch launch, cudaStream_t stream) {
    void* arguments[] = {&launch};
    return cudaLaunchKernel(lorabake_merge<Geometry>, dim3(Geometry::block_count(launch)),
                            dim3(LORABAKE_ISA::kBlockThreads), arguments, 0, stream);
  }
};

}  // namespace

const Runtime& device_runtime() {
  static const DeviceRuntime runtime;
  return runtime;
}

}  // namespace lorabake::cuda
