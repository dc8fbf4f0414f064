// One of ggml's devices, for the length of a run: it computes graphs for any number of threads.
#pragma once

#include <ggml-backend.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device/spot_check.h"

namespace lorabake {

// Of the graph whose tensors are all those of the context, before it is computed.
GraphKind kind_of(ggml_context* context);

class Device {
 public:
  struct Work {
    ggml_context* context;  // holds the graph's tensors, and no others
    ggml_cgraph* graph;
    std::function<void()> upload;
    std::function<void()> download;
  };

  Device(ggml_backend_dev_t handle, std::string name);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  // Computes a graph, with the operations that the device lacks on the CPU. False if it has no memory for the graph,
  // which cannot be used again.
  [[nodiscard]] bool compute(const Work& work);

  // Memory that outlasts a graph, but not the device. Null if there is none to spare.
  std::shared_ptr<ggml_backend_buffer> allocate(size_t bytes);

  SpotChecks& spot_checks() { return spot_checks_; }

  // Whether a graph of this many weights should be cut in half without trying, since one as small ran out of memory.
  bool should_split(int64_t weights) const;
  void record_out_of_memory(int64_t weights);

  // For the report: what the device computed, and what had to be left to the CPU.
  void count(int64_t weights, bool is_on_device) { (is_on_device ? weights_on_device_ : weights_on_cpu_) += weights; }
  const std::string& name() const { return name_; }
  bool has_computed() const { return weights_on_device_ > 0; }
  std::vector<std::string> warnings() const;

 private:
  class Session;

  std::unique_ptr<Session> acquire();
  void release(std::unique_ptr<Session> session);

  ggml_backend_dev_t handle_;
  std::string name_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::vector<std::unique_ptr<Session>> idle_;
  size_t session_count_ = 0;
  size_t max_sessions_ = 0;
  std::atomic<size_t> allocated_bytes_ = 0;
  SpotChecks spot_checks_;
  std::atomic<int64_t> smallest_failed_ = INT64_MAX;
  std::atomic<int64_t> weights_on_device_ = 0;
  std::atomic<int64_t> weights_on_cpu_ = 0;
};

}  // namespace lorabake
