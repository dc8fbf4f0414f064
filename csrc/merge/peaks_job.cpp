// How large a scaled tensor's result will be, so that its scales can be chosen before it is rounded.

#include <cmath>
#include <mutex>

#include "merge/job.h"
#include "merge/tensor_delta.h"

namespace lorabake {
namespace {

class PeaksJob final : public Job {
 public:
  PeaksJob(const Weights& weights, const RunContext& context)
      : stored_(*weights.stored),
        delta_(context.weights, weights),
        scale_(weights.scale.value_or(ValueScale{{1}, stored_.rows() * stored_.width, weights.row_length()})),
        band_rows_(divide_up(kBandWeights, stored_.width)),
        peaks_(scale_.values.size()) {}

  int64_t band_count() const override { return divide_up(stored_.rows(), band_rows_); }

  int64_t run_band(int64_t band, Workspace& /*workspace*/) override {
    const Range rows = Range{band, band + 1}.scaled(band_rows_).intersect({0, stored_.rows()});
    const Matrix values = delta_.current(rows);
    const Range elements = rows.scaled(stored_.width);
    std::vector<std::pair<int64_t, float>> found;
    scale_.for_each_run(elements, delta_.weights().row_length(), [&](Range run, int64_t index) {
      float peak = 0;
      for (int64_t i = run.begin; i < run.end; ++i) peak = std::max(peak, std::abs(values.values[i - elements.begin]));
      found.emplace_back(index, peak);
    });
    const std::scoped_lock lock(mutex_);
    for (const auto& [index, peak] : found) peaks_[index] = std::max(peaks_[index], peak);
    return stored_.tensor.type().bytes(elements.size());
  }

  void finish(JobOutcome& outcome) const override { outcome.peaks = peaks_; }

 private:
  static constexpr int64_t kBandWeights = 1 << 17;

  const ModelTensor& stored_;
  TensorDelta delta_;
  ValueScale scale_;
  int64_t band_rows_;
  std::mutex mutex_;
  std::vector<float> peaks_;
};

}  // namespace

std::unique_ptr<Job> peaks_job(const Task& task, const RunContext& context) {
  return std::make_unique<PeaksJob>(context.weights[task.tensor], context);
}

}  // namespace lorabake
