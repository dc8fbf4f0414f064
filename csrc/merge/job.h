// One task, prepared, as bands that any thread may do in any order.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "merge/statistics.h"
#include "merge/task.h"

namespace lorabake {

// A thread's buffers, kept from band to band.
struct Workspace {
  std::vector<uint8_t> input;
  std::vector<uint8_t> output;
  std::vector<float> tiles;
};

// Three tiles, each starting on a cache line.
std::array<float*, 3> reserve_tiles(std::vector<float>& buffer, int64_t tile_size);

struct JobOutcome {
  Statistics statistics;
  std::vector<float> peaks;
  Residual residual;
};

class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  virtual int64_t band_count() const = 0;
  // Does one band, and returns the bytes of output that it stands for.
  virtual int64_t run_band(int64_t band, Workspace& workspace) = 0;
  virtual void finish(JobOutcome& /*outcome*/) const {}
};

// What all the jobs of a run share.
struct RunContext {
  const RunOptions& options;
  size_t adapter_count;
  std::vector<Weights> weights;  // of every tensor of the model
  Device* device;                // where the changes are computed; null: the CPU
};

// Whether the output's bytes are the input's.
bool is_plain_copy(const Task& task, const ModelTensor& stored);
bool overwrites_its_input(const Task& task, const Tensor& input);
// The weights, or a snapshot of them where one band would overwrite what another reads.
Weights stable_weights(const Task& task, Weights weights);
// Moves the sinks of the scales of each quantized layer that changes to the layer's task, which alone knows their
// values.
void hand_over_scales(const LoraModel& model, std::vector<Task>& tasks);

std::unique_ptr<Job> copy_job(const Task& task, const RunContext& context);
std::unique_ptr<Job> layer_job(const Task& task, const RunContext& context);
std::unique_ptr<Job> merge_job(const Task& task, const RunContext& context);
std::unique_ptr<Job> peaks_job(const Task& task, const RunContext& context);

}  // namespace lorabake
