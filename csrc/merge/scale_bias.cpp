#include "merge/scale_bias.h"

#include <array>
#include <cmath>

#include "quant/codec.h"

namespace lorabake {
namespace {

// As wide as the narrowest tile of blocks, so that tiles change nothing. It is long enough to leave the sub-blocks most
// of their chance projections, from which the scales gain.
constexpr int64_t kRunWeights = 256;

// Judged by each block's first and last weights that are not zero. A block without a change must keep its bytes, and
// taking growth out of a change to a few weights would spread it over all.
bool reaches_every_block(const float* weights, const float* change, int64_t count, int64_t block_weights) {
  for (int64_t block = 0; block < count; block += block_weights) {
    int64_t first = block;
    int64_t last = block + block_weights - 1;
    while (first < last && weights[first] == 0) ++first;
    while (first < last && weights[last] == 0) --last;
    if (change[first] == 0 || change[last] == 0) return false;
  }
  return true;
}

}  // namespace

// With all columns brought to one size, the mean of their squared cosines is clearly over the 1 / length of unrelated
// ones. It reads rows that lie close together.
bool are_rows_alike(const Weights& weights) {
  constexpr int64_t kRows = 32;
  constexpr int64_t kLength = 32;
  constexpr double kLeastExcess = 1.15;  // unrelated rows give 0.95 to 1, and chance moves that by 0.02
  const int64_t row_length = weights.row_length();
  if (row_length < kRunWeights || weights.tensor.elements() < kRows * row_length) return false;
  const int64_t stride = std::min(weights.tensor.elements() / row_length / kRows, int64_t{8}) * row_length;
  Matrix sample(kRows, kRunWeights);
  for (int64_t row = 0; row < kRows; ++row)
    read_values(weights.tensor, {row * stride, row * stride + kRunWeights}, sample.row(row));
  for (int64_t column = 0; column < kRunWeights; ++column) {
    float squares = 0;
    for (int64_t row = 0; row < kRows; ++row) squares += sample.row(row)[column] * sample.row(row)[column];
    for (int64_t row = 0; row < kRows && squares > 0; ++row) sample.row(row)[column] /= std::sqrt(squares);
  }
  double sum = 0;
  double pairs = 0;
  for (int64_t column = 0; column < kRunWeights; column += kLength) {
    const auto dot = [&](int64_t i, int64_t j) -> double {
      return kernels().dot(sample.row(i) + column, sample.row(j) + column, kLength);
    };
    std::array<double, kRows> squares{};
    for (int64_t i = 0; i < kRows; ++i) {
      squares[i] = dot(i, i);
      for (int64_t j = 0; j < i; ++j) {
        if (squares[i] * squares[j] == 0) continue;
        sum += std::pow(dot(i, j), 2) / (squares[i] * squares[j]);
        ++pairs;
      }
    }
  }
  return kLength * sum > kLeastExcess * pairs;
}

bool may_follow_rows(const TensorDelta& delta) {
  constexpr int64_t kRuns = 32;
  constexpr double kLeastExcess = 3;  // unrelated runs give 1, and chance moves that by a quarter
  bool has_difference = false;
  for (const AppliedPatch& applied : delta.weights().stored->patches) {
    const Patch& patch = applied.bound->patch;
    if (patch.replaces) continue;
    if (patch.footprint.reads != Footprint::Reads::kNothing) return true;
    has_difference = has_difference || !patch.full_shape.empty();
  }
  if (!has_difference) return false;
  // Only its values can tell: the mean of length · cosine² between the runs of a sample and their weights.
  const RowSample sample = delta.sample(kRuns);
  double sum = 0;
  for (int64_t row = 0; const Range run : sample.runs) {
    const int64_t length = run.size() * sample.delta.columns;
    const auto dot = [&](const Matrix& first, const Matrix& second) -> double {
      return kernels().dot(first.row(row), second.row(row), length);
    };
    const double sizes = dot(sample.delta, sample.delta) * dot(sample.weights, sample.weights);
    if (sizes > 0) sum += static_cast<double>(length) * std::pow(dot(sample.delta, sample.weights), 2) / sizes;
    row += run.size();
  }
  return sum > kLeastExcess * static_cast<double>(sample.runs.size());
}

bool may_follow_columns(const AppliedPatch& applied) {
  const Patch& patch = applied.bound->patch;
  const bool is_transposed = applied.placement().transposed;
  if (patch.magnitude) return (patch.magnitude->axis == Axis::kRows) == is_transposed;
  if (patch.footprint.reads == Footprint::Reads::kRowGroup) return is_transposed;
  return !patch.replaces && patch.footprint.reads != Footprint::Reads::kNothing;
}

std::vector<float> take_growth(const CodecTile& tile, int64_t block_weights, const float* weights, float* delta) {
  const Kernels& table = kernels();
  std::vector<float> growth(tile.size() / block_weights);
  for (int64_t row = 0; row < tile.size(); row += tile.columns) {
    for (int64_t first = row; first < row + tile.columns; first += kRunWeights) {
      const int64_t count = std::min(kRunWeights, row + tile.columns - first);
      const float* base = weights + first;
      float* change = delta + first;
      if (!reaches_every_block(base, change, count, block_weights)) continue;
      const float factor = table.dot(base, change, count) / table.dot(base, base, count);
      if (!std::isnormal(factor)) continue;
      const float taken = std::clamp(factor, kMinScaleGrowth, kMaxScaleGrowth);
      table.add_scaled(change, base, -taken, count);
      std::fill_n(&growth[first / block_weights], count / block_weights, taken);
    }
  }
  return growth;
}

}  // namespace lorabake
