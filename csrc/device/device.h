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

namespace lorabake {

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

  // Operations that the device lacks run on the CPU. False if it has no memory for the graph, which is then spoilt.
  [[nodiscard]] bool compute(const Work& work);

  // A graph that did not fit is cut in half, and later ones are cut as small without trying.
  bool should_split(int64_t weights) const;
  void note_misfit(int64_t weights);

  // For the report: what the device computed, and what had to be left to the CPU.
  void count(int64_t weights, bool is_on_device) { (is_on_device ? computed_ : left_) += weights; }
  const std::string& name() const { return name_; }
  bool has_computed() const { return computed_ > 0; }
  std::vector<std::string> warnings() const;

 private:
  class Session;

  std::unique_ptr<Session> borrow();
  void give_back(std::unique_ptr<Session> session);

  ggml_backend_dev_t handle_;
  std::string name_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<Session>> idle_;
  size_t session_count_ = 0;
  size_t most_sessions_;
  std::atomic<int64_t> smallest_misfit_ = INT64_MAX;
  std::atomic<int64_t> computed_ = 0;
  std::atomic<int64_t> left_ = 0;
};

}  // namespace lorabake
