#include "device/device.h"

#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <system_error>

#include "base/error.h"
#include "base/hooks.h"
#include "device/ggml_log.h"
#include "device/own_thread.h"

namespace lorabake {
namespace {

// ggml reports a buffer that it cannot get, but ends the process if a backend's own scratch space runs out. So each
// session is counted at far more than its graph takes.
constexpr size_t kSessionBytes = size_t{128} << 20U;
// The part of it that `allocate` may take.
constexpr size_t kLastingBytesPerSession = kSessionBytes / 2;
// Enough to keep the bus busy in both directions.
constexpr size_t kMaxSessions = 16;
// Smaller graphs than this spend their time waiting for the device.
constexpr int64_t kMinSplitWeights = 1 << 14;

size_t sessions_that_fit(ggml_backend_dev_t device) {
  size_t free = 0;
  size_t total = 0;
  ggml_backend_dev_memory(device, &free, &total);
  return total == 0 ? 1 : std::min(free / kSessionBytes, kMaxSessions);  // 0: the backend cannot tell
}

std::vector<ggml_tensor*> tensors_of(ggml_context* context) {
  std::vector<ggml_tensor*> tensors;
  for (ggml_tensor* each = ggml_get_first_tensor(context); each != nullptr; each = ggml_get_next_tensor(context, each))
    tensors.push_back(each);
  return tensors;
}

Error failure(std::string_view error_code, const std::string& device, const std::string& what) {
  return Error(error_code, "the device ", device, " ", what, take_ggml_errors()).with(remedy::kCpuBackend);
}

}  // namespace

GraphKind kind_of(ggml_context* context) {
  const std::vector<ggml_tensor*> tensors = tensors_of(context);
  GraphKind kind;
  for (const ggml_tensor* tensor : tensors) {
    kind.push_back(tensor->op);
    kind.push_back(tensor->data == nullptr ? 0 : 1);  // whether it has memory of its own
    kind.insert(kind.end(), std::begin(tensor->ne), std::end(tensor->ne));
    for (const ggml_tensor* source : tensor->src) {
      if (source != nullptr) kind.push_back(std::ranges::find(tensors, source) - tensors.begin());
    }
  }
  return kind;
}

// One instance of the backend, with a scheduler. Each has its own stream or queue, so one thread's transfers overlap
// another's arithmetic.
class Device::Session {
 public:
  explicit Session(ggml_backend_ptr device) : device_(std::move(device)), cpu_(ggml_backend_cpu_init()) {
    ggml_backend_cpu_set_n_threads(cpu_.get(), 1);
  }

  bool compute(const Work& work) {
    const std::vector<ggml_tensor*> tensors = tensors_of(work.context);
    prepare_scheduler(kind_of(work.context), tensors.size());
    for (ggml_tensor* tensor : tensors) {
      if (tensor->view_src != nullptr) continue;  // a view lies where its source does
      const bool is_supported = tensor->op == GGML_OP_NONE || (ggml_backend_supports_op(device_.get(), tensor) &&
                                                               !hooks::device_lacks(ggml_op_name(tensor->op)));
      ggml_backend_sched_set_tensor_backend(scheduler_.get(), tensor, is_supported ? device_.get() : cpu_.get());
    }
    bool is_done = ggml_backend_sched_alloc_graph(scheduler_.get(), work.graph);
    if (is_done) {
      work.upload();
      const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), work.graph);
      if (status != GGML_STATUS_SUCCESS && status != GGML_STATUS_ALLOC_FAILED)
        throw failure(code::kIoError, ggml_backend_name(device_.get()), "failed");
      is_done = status == GGML_STATUS_SUCCESS;
    }
    if (is_done) work.download();
    if (!is_done) scheduler_.reset();
    return is_done;
  }

 private:
  // A scheduler keeps its buffers, but also reuses its plan of them for any graph of as many nodes that fit. That is
  // right only for the same kind, which the bands of a tensor are of.
  void prepare_scheduler(GraphKind kind, size_t tensor_count) {
    if (scheduler_ && kind == kind_) {
      ggml_backend_sched_reset(scheduler_.get());
      return;
    }
    kind_ = std::move(kind);
    ggml_backend_t backends[] = {device_.get(), cpu_.get()};
    scheduler_.reset();
    // Room for a copy of each tensor on either side.
    scheduler_.reset(ggml_backend_sched_new(backends, nullptr, 2, 4 * tensor_count, false, false));
  }

  ggml_backend_ptr device_;
  ggml_backend_ptr cpu_;
  ggml_backend_sched_ptr scheduler_;
  GraphKind kind_;
};

Device::Device(ggml_backend_dev_t handle, std::string name) : handle_(handle), name_(std::move(name)) {
  take_ggml_errors();  // an earlier run's
  call_on_own_thread([this] { max_sessions_ = sessions_that_fit(handle_); });
}

Device::~Device() {
  call_on_own_thread([this] { idle_.clear(); });
}

bool Device::compute(const Work& work) {
  std::unique_ptr<Session> session = acquire();
  if (!session) return false;
  try {
    const bool is_done = session->compute(work);
    release(std::move(session));
    return is_done;
  } catch (const std::system_error& error) {  // Vulkan's, which ggml lets through
    release(nullptr);
    throw failure(code::kIoError, name_, text("failed: ", error.what()));
  } catch (...) {
    release(nullptr);
    throw;
  }
}

std::shared_ptr<ggml_backend_buffer> Device::allocate(size_t bytes) {
  ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(handle_);
  const bool fits = (allocated_bytes_ += bytes) <= max_sessions_ * kLastingBytesPerSession &&
                    bytes <= ggml_backend_buft_get_max_size(type);
  ggml_backend_buffer_t buffer = fits ? ggml_backend_buft_alloc_buffer(type, bytes) : nullptr;
  if (buffer == nullptr) {
    allocated_bytes_ -= bytes;
    return nullptr;
  }
  return {buffer, [this, bytes](ggml_backend_buffer_t own) {
            ggml_backend_buffer_free(own);
            allocated_bytes_ -= bytes;
          }};
}

std::unique_ptr<Device::Session> Device::acquire() {
  if (max_sessions_ == 0) return nullptr;
  std::unique_lock lock(mutex_);
  released_.wait(lock, [this] { return !idle_.empty() || session_count_ < max_sessions_; });
  if (idle_.empty()) {
    ggml_backend_ptr backend(ggml_backend_dev_init(handle_, nullptr));
    if (!backend) throw failure(code::kUnsupported, name_, "cannot be started");
    idle_.push_back(std::make_unique<Session>(std::move(backend)));
    ++session_count_;
  }
  std::unique_ptr<Session> session = std::move(idle_.back());
  idle_.pop_back();
  return session;
}

void Device::release(std::unique_ptr<Session> session) {
  const std::scoped_lock lock(mutex_);
  if (session) {
    idle_.push_back(std::move(session));
  } else {
    --session_count_;
  }
  released_.notify_all();
}

bool Device::should_split(int64_t weights) const {
  return max_sessions_ > 0 && weights >= smallest_failed_ && weights >= 2 * kMinSplitWeights;
}

void Device::record_out_of_memory(int64_t weights) {
  const std::scoped_lock lock(mutex_);
  smallest_failed_ = std::min<int64_t>(smallest_failed_, weights);
}

std::vector<std::string> Device::warnings() const {
  if (weights_on_cpu_ == 0) return {};
  const double share = static_cast<double>(weights_on_cpu_) / static_cast<double>(weights_on_cpu_ + weights_on_device_);
  return {text(name_, " has too little free memory, so the CPU did ", std::ceil(100 * share), "% of its work.")};
}

}  // namespace lorabake
