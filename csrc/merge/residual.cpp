#include "merge/residual.h"

#include <bit>
#include <cmath>
#include <functional>

#include "merge/statistics.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

using namespace residual_sum;

// Another tool may hold the factors in BF16 or Q8_0, which moves the change by about this part of itself.
constexpr double kFactorError = 0.006;
// A row may hold this much more or less of its change: the strength is judged on many rows together.
constexpr double kRowStrengthSlack = 0.25;
constexpr int64_t kMaxSegments = 1024;
constexpr float kF16Step = 0x1p-10F;
constexpr float kBf16Step = 0x1p-7F;

using Values = std::vector<float>;

struct Steps {
  float relative;
  float least;  // where a float, or a block's scale, is subnormal
};

// ggml's quantizers leave about 2^(1 − bits) of Gaussian weights. That is a step / √12, and the largest of n such
// weights is near √(2 ln n) − 1/4.
Steps block_steps(const Type& type) {
  const double bits = type.bits() - (type.name.ends_with("_1") ? 0.3 : 0);  // a minimum gains less than it costs
  const double largest = std::sqrt(2 * std::log(static_cast<double>(type.block_weights))) - 0.25;
  const auto relative = static_cast<float>(std::exp2(1 - bits) * std::sqrt(12.0) / largest);
  if (type.name == "NVFP4") return {relative, 0x1p-8F};
  return {relative, type.block_weights > 32 ? 0x1p-14F : 0x1p-17F};
}

Steps steps_of(const Type& type) {
  if (type.is_blocked()) return block_steps(type);
  if (type.name == "F16") return {kF16Step, 0x1p-24F};
  if (type.name == "BF16") return {kBf16Step, 0};
  if (type.name == "F8_E4M3") return {0x1p-3F, 0x1p-9F};
  if (type.name == "F8_E5M2") return {0x1p-2F, 0x1p-16F};
  return {0x1p-20F, 0};  // a few roundings of f32 arithmetic
}

Values product(const float* first, const float* second, int64_t count) {
  Values result(count);
  kernels().add_multiplied(result.data(), first, second, count);
  return result;
}

void add(ResidualSums& sums, const ResidualSums& other) {
  std::ranges::transform(sums, other, sums.begin(), std::plus());
}

void add_row(Residual& result, const ResidualMeter::RowSums& row) {
  const ResidualSums& sums = row.sums;
  const double fit = sums[kChange] > 0 ? sums[kErrorChange] / sums[kChange] : 0;
  const double excess = std::clamp(fit, -kRowStrengthSlack, kRowStrengthSlack);
  const double rest = sums[kError] - 2 * excess * sums[kErrorChange] + excess * excess * sums[kChange];
  const double both = sums[kMergedNoise] + sums[kBaseNoise];
  if (rest > 0) {
    result.worst_row = std::max(result.worst_row, std::sqrt(rest / sums[kMergedNoise]));
    result.worst_row_with_base = std::max(result.worst_row_with_base, std::sqrt(rest / both));
  }
  // In a 2-bit type, a row of zeros is hardly further off than a rounded one. But it does not point the same way.
  if (4 * both < row.target && row.error_target < -row.target / 2) ++result.collapsed_rows;
}

void add_pair(Residual& result, const ResidualMeter::RowSums& row, const ResidualMeter::RowSums& next) {
  const bool are_alike = 4 * row.target_next * row.target_next > row.target * next.target;  // and so round alike
  if (are_alike || row.error_next_variance == 0) return;
  ++result.row_pairs;
  if (row.error_next * row.error_next > 9 * row.error_next_variance) ++result.correlated_pairs;
}

}  // namespace

Grid::Grid(const Tensor& tensor, const std::optional<ValueScale>& scale)
    : block_weights_(tensor.type().block_weights),
      relative_step_(steps_of(tensor.type()).relative),
      least_step_(steps_of(tensor.type()).least) {
  if (const QuantizedLayer* layer = layer_behind(tensor)) {
    layer_steps_ = std::make_shared<const Values>(layer->least_steps());
    block_weights_ = layer->columns() / layer->block_scales.columns();
    relative_step_ = layer->format->relative_step;
  }
  if (scale) least_step_ *= std::abs(std::ranges::max(scale->values, {}, [](float value) { return std::abs(value); }));
}

Grid Grid::narrowed(const Values& values) const {
  if (block_weights_ > 1 || layer_steps_) return *this;
  uint32_t used = 0;
  for (const float value : values) used |= std::bit_cast<uint32_t>(value);
  Grid result = *this;
  if ((used & 0x1FFFU) == 0 && relative_step_ < kF16Step) {
    result.relative_step_ = kF16Step;
    result.least_step_ = 0x1p-24F;
  }
  if ((used & 0xFFFFU) == 0) result.relative_step_ = std::max(relative_step_, kBf16Step);
  return result;
}

Values Grid::steps(const Values& magnitudes, const Tile& tile, int64_t width) const {
  const auto step = [relative = relative_step_, least = least_step_](float size) {
    return std::max(size * relative, least);
  };
  const int64_t count = std::ssize(magnitudes);
  Values result(count);
  if (layer_steps_) {
    const int64_t length = tile.columns.size();
    for (int64_t i = 0; i < count;) {
      const int64_t element = (tile.rows.begin + i / length) * width + tile.columns.begin + i % length;
      const float least = (*layer_steps_)[element / block_weights_];
      const int64_t end = i + std::min(length - i % length, block_weights_ - element % block_weights_);
      for (; i < end; ++i) result[i] = std::max(magnitudes[i] * relative_step_, least);
    }
    return result;
  }
  if (block_weights_ == 1) {
    std::ranges::transform(magnitudes, result.begin(), step);
    return result;
  }
  for (int64_t first = 0; first < count; first += block_weights_) {
    const int64_t end = std::min(first + block_weights_, count);
    int32_t largest = 0;  // magnitudes sort as their bits do, and a loop over integers vectorises
    for (int64_t i = first; i < end; ++i) largest = std::max(largest, std::bit_cast<int32_t>(magnitudes[i]));
    std::fill(result.begin() + first, result.begin() + end, step(std::bit_cast<float>(largest)));
  }
  return result;
}

// A single float may be all that counts in a tensor, and may be a whole step off: that is 2.5 times this deviation.
double Grid::variance() const { return block_weights_ > 1 ? 1.0 / 12 : 0.16; }

ResidualMeter::ResidualMeter(const Task& task, const ModelTensor& stored, const Tiling& tiling, size_t adapter_count)
    : tiling_(tiling),
      width_(stored.width),
      merged_grid_(task.compare.value_or(stored.tensor), task.scale_out),
      base_grid_(stored.tensor, task.scale_in),
      adapter_count_(adapter_count),
      tile_rows_(tiling.tile_row_count()),
      bands_(divide_up(tiling.tile_row_count(), tiling.tile_rows_per_band())) {}

ResidualMeter::Band ResidualMeter::start_band(Range tile_rows) const {
  const Range rows = tiling_.rows(tile_rows);
  return {rows, std::vector<RowSums>(rows.size()), std::vector<AdapterSums>(adapter_count_)};
}

void ResidualMeter::add_tile(Band& band, const Tile& change, const float* weights, const Matrix& by_adapter,
                             const float* merged) const {
  const int64_t count = change.size();
  const float* delta = change.values;
  Values target(weights, weights + count);
  kernels().add_scaled(target.data(), delta, 1, count);
  Values error(merged, merged + count);
  const Grid grid = merged_grid_.narrowed(error);
  kernels().add_scaled(error.data(), weights, -1, count);
  kernels().add_scaled(error.data(), delta, -1, count);
  Values sizes(count);
  for (int64_t i = 0; i < count; ++i) sizes[i] = std::max(std::abs(weights[i]), std::abs(target[i]));
  const Values steps = grid.steps(sizes, change, width_);
  const Values base_steps = base_grid_.steps(sizes, change, width_);
  // A weight that moves by d on average, in whole steps, has a variance of at most |d| · step, and step² / 4.
  Values flips(count);
  for (int64_t i = 0; i < count; ++i) flips[i] = steps[i] * std::min(std::abs(delta[i]), steps[i] / 4);
  const Values squares = product(delta, delta, count);
  const Values along = product(error.data(), delta, count);

  const int64_t width = change.columns.size();
  for (int64_t row = 0; row < change.rows.size(); ++row) {
    const auto sum = [&](const float* first, const float* second) {
      return dot(first + row * width, second + row * width, width);
    };
    RowSums& own = band.row_sums[change.rows.begin + row - band.rows.begin];
    const double size = sum(delta, delta);
    ResidualSums sums{};
    sums[kChange] = size;
    sums[kError] = sum(error.data(), error.data());
    sums[kWeights] = sum(weights, weights);
    sums[kErrorChange] = sum(error.data(), delta);
    sums[kErrorWeights] = sum(error.data(), weights);
    sums[kChangeWeights] = sum(delta, weights);
    sums[kSeenVariance] = sum(along.data(), along.data());
    sums[kFlipVariance] = sum(squares.data(), flips.data());
    sums[kMergedNoise] = grid.variance() * sum(steps.data(), steps.data()) + kFactorError * kFactorError * size;
    sums[kBaseNoise] = base_grid_.variance() * sum(base_steps.data(), base_steps.data());
    add(own.sums, sums);
    own.target += sum(target.data(), target.data());
    own.error_target += sums[kErrorWeights] + sums[kErrorChange];
    if (row % 2 != 0 || row + 1 == change.rows.size()) continue;
    const Values both = product(&error[row * width], &error[(row + 1) * width], width);
    own.target_next += sum(target.data(), &target[width]);
    own.error_next += sum(error.data(), &error[width]);
    own.error_next_variance += dot(both.data(), both.data(), width);
  }
  for (int64_t adapter = 0; adapter < std::ssize(band.adapters); ++adapter) {
    const float* part = by_adapter.rows == 0 ? delta : by_adapter.row(adapter);
    AdapterSums& own = band.adapters[adapter];
    own.change += dot(part, part, count);
    own.change_weights += dot(part, weights, count);
    own.flip_variance += dot(product(part, part, count).data(), flips.data(), count);
  }
}

void ResidualMeter::finish_band(Range tile_rows, Band band) {
  Residual& own = bands_[tile_rows.begin / tiling_.tile_rows_per_band()];
  for (int64_t tile_row = tile_rows.begin; tile_row < tile_rows.end; ++tile_row) {
    const Range rows = tiling_.rows({tile_row, tile_row + 1});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const RowSums& sums = band.row_sums[row - band.rows.begin];
      add(tile_rows_[tile_row], sums.sums);
      add_row(own, sums);
      if (row + 1 < rows.end) add_pair(own, sums, band.row_sums[row + 1 - band.rows.begin]);
    }
  }
  own.adapters = std::move(band.adapters);
}

Residual ResidualMeter::result() const {
  Residual all;
  all.adapters.resize(adapter_count_);
  for (const Residual& band : bands_) {
    all.worst_row = std::max(all.worst_row, band.worst_row);
    all.worst_row_with_base = std::max(all.worst_row_with_base, band.worst_row_with_base);
    all.collapsed_rows += band.collapsed_rows;
    all.row_pairs += band.row_pairs;
    all.correlated_pairs += band.correlated_pairs;
    for (size_t adapter = 0; adapter < band.adapters.size(); ++adapter) {
      all.adapters[adapter].change += band.adapters[adapter].change;
      all.adapters[adapter].change_weights += band.adapters[adapter].change_weights;
      all.adapters[adapter].flip_variance += band.adapters[adapter].flip_variance;
    }
  }
  const int64_t count = std::ssize(tile_rows_);
  all.segments.resize(std::min(count, kMaxSegments));
  for (int64_t row = 0; row < count; ++row) add(all.segments[row * std::ssize(all.segments) / count], tile_rows_[row]);
  return all;
}

}  // namespace lorabake
