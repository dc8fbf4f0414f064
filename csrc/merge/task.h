// What a run is asked to do, and what it reports.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "merge/backend.h"
#include "merge/weights.h"
#include "quant/kernels/kernels.h"

namespace lorabake {

struct Place {
  std::shared_ptr<Sink> sink;
  int64_t offset = 0;
};

// One output tensor. It is copied if no patch touches it and its type stays.
struct Task {
  size_t tensor = 0;
  std::shared_ptr<Sink> sink;  // null: the result is computed and dropped
  int64_t offset = 0;
  const Type* type = nullptr;     // null: the input's, which for a quantized layer is its own format
  std::vector<float> importance;  // one for each column, expert after expert in a stack; or none
  std::optional<ValueScale> scale_in;
  std::optional<ValueScale> scale_out;
  std::optional<Tensor> compare;  // a finished tensor to measure, instead of making one
  // For error feedback: one table (merge/hessian.h) for each expert, or nothing for one whose inputs are unknown.
  std::vector<std::optional<Tensor>> hessians;
  // For a quantized layer that changes: where its scale tensors go. The run takes these from their own tasks.
  std::vector<Place> scale_places = {};
};

enum class Mode : uint8_t {
  kMerge,
  kSample,  // only the rows that the statistics use, and nothing is written
  kPeaks,   // the largest magnitude of the result under each value of `scale_in`, before any rounding
};

struct RunOptions {
  Rounding rounding = Rounding::kAuto;
  Mode mode = Mode::kMerge;
  int threads = 0;  // 0: all cores
  Backend backend;
  // Tensor, bytes done, bytes in all. Called on the caller's thread about ten times a second; an exception cancels.
  std::function<void(const std::string&, int64_t, int64_t)> progress;
  // Whether a thread may outlive a cancelled run, which is safe only if this code is never unloaded.
  bool may_abandon_threads = false;
};

// How much of a change D is in the result M: kept = <M − W, D> / <D, D>. Nothing where D is zero.
struct Share {
  std::optional<double> kept;
  std::optional<double> standard_error;  // what rounding noise alone would move `kept` by
};

// Sums over some rows of a finished tensor, for its error E = M − W − D. Python's `Sums` has the same order.
namespace residual_sum {
enum Index : uint8_t {
  kChange,         // <D, D>
  kError,          // <E, E>
  kWeights,        // <W, W>
  kErrorChange,    // <E, D>
  kErrorWeights,   // <E, W>
  kChangeWeights,  // <D, W>
  kSeenVariance,   // of <E, D>, from the errors that are there
  kFlipVariance,   // of <E, D>, had the change been rounded without bias
  kMergedNoise,    // the <E, E> of a plain rounding to the merged type
  kBaseNoise,      // and to the base's
  kCount,
};
}  // namespace residual_sum
using ResidualSums = std::array<double, residual_sum::kCount>;

// Three of those sums, for one adapter's own part of D.
struct AdapterSums {
  double change = 0;
  double change_weights = 0;
  double flip_variance = 0;
};

struct Residual {
  std::vector<ResidualSums> segments;  // runs of rows, in order
  std::vector<AdapterSums> adapters;
  double worst_row = 0;            // the largest error of a row, in units of its kMergedNoise
  double worst_row_with_base = 0;  // the same, with its kBaseNoise added
  int64_t collapsed_rows = 0;      // that hold less than half of their values
  int64_t row_pairs = 0;           // of neighbours
  int64_t correlated_pairs = 0;    // those whose errors agree or disagree by more than three deviations
};

struct TensorResult {
  Share share;
  std::optional<double> noise;  // |M − W − D| / |W|
  std::vector<Share> adapters;
  std::vector<float> peaks;
  Residual residual;  // of a task that compares
};

struct RunResult {
  std::vector<TensorResult> tensors;  // one for each task
  std::vector<Share> adapters;        // over all tasks
  std::string backend;                // what computed the changes: "cpu", a device, "fused", or several joined by +
  std::vector<std::string> warnings;
};

}  // namespace lorabake
