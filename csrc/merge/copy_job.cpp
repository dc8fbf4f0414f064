// A tensor that stays as it is.

#include "merge/encoder.h"
#include "merge/job.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

class CopyJob final : public Job {
 public:
  CopyJob(const Task& task, const Tensor& tensor, bool writes) : task_(task), tensor_(tensor), writes_(writes) {}

  int64_t band_count() const override { return divide_up(tensor_.bytes(), kBandBytes); }

  int64_t run_band(int64_t band, Workspace& /*workspace*/) override {
    const Range bytes = Range{band, band + 1}.scaled(kBandBytes).intersect({0, tensor_.bytes()});
    if (writes_)
      task_.sink->copy(task_.offset + bytes.begin, bytes.size(), *tensor_.source(), tensor_.offset() + bytes.begin);
    return bytes.size();
  }

 private:
  // A file takes one writer at a time, so a long copy would hold up the threads that compute.
  static constexpr int64_t kBandBytes = int64_t{2} << 20;

  const Task& task_;
  Tensor tensor_;
  bool writes_;
};

}  // namespace

bool is_plain_copy(const Task& task, const ModelTensor& stored) {
  return stored.tensor.elements() == 0 || (stored.patches.empty() && !task.compare && !requantizes(task, stored));
}

std::unique_ptr<Job> copy_job(const Task& task, const RunContext& context) {
  const Weights& weights = context.weights[task.tensor];
  const Tensor& tensor = keeps_layer_format(task, *weights.stored) ? stored_tensor(weights.tensor) : weights.tensor;
  const bool writes = task.sink && context.options.mode == Mode::kMerge;
  return std::make_unique<CopyJob>(task, tensor.strides().empty() ? tensor : tensor.snapshot(), writes);
}

}  // namespace lorabake
