// A tensor that changes: read a band, then for each tile the delta and the encoder, then write the band.

#include <cmath>
#include <cstring>

#include "base/cancellation.h"
#include "merge/encoder.h"
#include "merge/job.h"

namespace lorabake {
namespace {

// The statistics look at this many weights, or at one in kMaxSampleStride if that is more.
constexpr int64_t kSampleWeights = 1 << 18;
constexpr int64_t kMaxSampleStride = 32;

Weights stable_weights(const Task& task, Weights weights) {
  if (overwrites_its_input(task, weights.tensor) && reads_across_bands(*weights.stored))
    weights.tensor = weights.tensor.snapshot();
  return weights;
}

uint8_t* reserve_bytes(std::vector<uint8_t>& buffer, int64_t bytes) {
  if (std::ssize(buffer) < bytes + kBlockPadding) buffer.resize(bytes + kBlockPadding);
  return buffer.data();
}

// Three tiles, each starting on a cache line.
std::array<float*, 3> reserve_tiles(std::vector<float>& buffer, int64_t tile_size) {
  constexpr int64_t kLine = 16;
  const int64_t pitch = divide_up(tile_size, kLine) * kLine;
  if (std::ssize(buffer) < 3 * pitch + kLine) buffer.resize(3 * pitch + kLine);
  void* start = buffer.data();
  size_t space = buffer.size() * sizeof(float);
  auto* first = static_cast<float*>(std::align(kLine * sizeof(float), 3 * pitch * sizeof(float), start, space));
  return {first, first + pitch, first + 2 * pitch};
}

class MergeJob final : public Job {
 public:
  MergeJob(const Task& task, const RunContext& context)
      : task_(task),
        context_(context),
        delta_(context.weights, stable_weights(task, context.weights[task.tensor]), context.device),
        stored_(*delta_.weights().stored),
        input_type_(stored_.tensor.type()),
        output_type_(output_type(task, stored_)),
        has_output_buffer_(task.compare || requantizes(task, stored_)),
        encoder_(task, delta_, task.compare ? Rounding::kNearest : context.options.rounding),
        tiling_(encoder_.tiling()),
        statistics_(band_count(), Statistics(context.adapter_count)) {
    choose_rows();
  }

  int64_t band_count() const override { return divide_up(tiling_.tile_row_count(), tiling_.tile_rows_per_band()); }

  int64_t run_band(int64_t index, Workspace& workspace) override {
    const Range tile_rows =
        Range{index, index + 1}.scaled(tiling_.tile_rows_per_band()).intersect({0, tiling_.tile_row_count()});
    const Range elements = tiling_.rows(tile_rows).scaled(stored_.width);
    const int64_t bytes = output_type_.bytes(elements.size());
    if (context_.options.mode == Mode::kSample) {
      for (int64_t row = tile_rows.begin; row < tile_rows.end; ++row) {
        if (states_[row] == State::kSampled) compute({row, row + 1}, workspace, statistics_[index]);
      }
      return bytes;
    }
    const uint8_t* result = compute(tile_rows, workspace, statistics_[index]);
    if (task_.sink) task_.sink->write(task_.offset + output_type_.bytes(elements.begin), bytes, result);
    return bytes;
  }

  void finish(JobOutcome& outcome) const override {
    for (const Statistics& band : statistics_) outcome.statistics.add(band, changed_per_sampled_);
    outcome.statistics.add(unchanged_statistics_, unchanged_per_sampled_);
  }

 private:
  enum class State : uint8_t { kUnchanged, kChanged, kSampled };

  struct Band {
    int64_t first_index;
    uint8_t* input;
    uint8_t* output;
    BandDelta delta;
    Statistics& statistics;
  };

  // Which rows of tiles change, and which of those the statistics look at.
  void choose_rows() {
    std::vector<int64_t> changed;
    std::vector<int64_t> unchanged;
    for (int64_t row = 0; row < tiling_.tile_row_count(); ++row) {
      (has_output_buffer_ || delta_.touches(tiling_.rows({row, row + 1})) ? changed : unchanged).push_back(row);
    }
    states_.assign(tiling_.tile_row_count(), State::kUnchanged);
    for (const int64_t row : changed) states_[row] = State::kChanged;
    changed_per_sampled_ = visit_sample(changed, [&](int64_t row) { states_[row] = State::kSampled; });
    unchanged_per_sampled_ = visit_sample(unchanged, [&](int64_t row) {
      unchanged_statistics_.add_unchanged(delta_.weights().values(tiling_.rows({row, row + 1})));
    });
  }

  // Visits an evenly spaced sample of the rows, and returns how many rows there are for each one visited.
  template <class Visit>
  double visit_sample(const std::vector<int64_t>& rows, Visit visit) const {
    const int64_t all = std::ssize(rows);
    const int64_t wanted = divide_up(kSampleWeights, tiling_.rows({0, 1}).size() * stored_.width);
    const int64_t count = task_.compare ? all : std::min(all, std::max({wanted, all / kMaxSampleStride, int64_t{4}}));
    for (int64_t i = 0; i < count; ++i) {
      cancellation_point();
      visit(rows[(2 * i + 1) * all / (2 * count)]);
    }
    return count == 0 ? 0 : static_cast<double>(all) / static_cast<double>(count);
  }

  const uint8_t* compute(Range tile_rows, Workspace& workspace, Statistics& statistics) const {
    const Range rows = tiling_.rows(tile_rows);
    const Range elements = rows.scaled(stored_.width);
    uint8_t* input = reserve_bytes(workspace.input, input_type_.bytes(elements.size()));
    uint8_t* output = has_output_buffer_ ? reserve_bytes(workspace.output, output_type_.bytes(elements.size())) : input;
    delta_.weights().read_bytes(rows, input);
    if (task_.compare) task_.compare->read_bytes(elements, output);

    const Band band = {elements.begin, input, output, delta_.band(rows), statistics};
    const auto [delta, weights, merged] = reserve_tiles(workspace.tiles, tiling_.largest_tile());
    // Down the band first, so that the panel of the right-hand factor stays in the cache.
    for (int64_t column = 0; column < stored_.width; column += tiling_.tile_columns()) {
      const Range columns = {column, std::min(column + tiling_.tile_columns(), stored_.width)};
      for (int64_t row = tile_rows.begin; row < tile_rows.end; ++row) {
        if (states_[row] == State::kUnchanged) continue;
        merge_tile(band, {tiling_.rows({row, row + 1}), columns, delta}, weights,
                   states_[row] == State::kSampled ? merged : nullptr);
      }
    }
    return output;
  }

  // Computes and encodes one tile. Given a buffer for the `merged` values, it measures the result too.
  void merge_tile(const Band& band, const Tile& delta, float* weights, float* merged) const {
    cancellation_point();
    const CodecTile codec_tile = tiling_.codec_tile(delta);
    const uint8_t* input = band.input + input_type_.bytes(codec_tile.first_index - band.first_index);
    uint8_t* output = band.output + output_type_.bytes(codec_tile.first_index - band.first_index);
    if (merged != nullptr || encoder_.reads_weights() || band.delta.reads_weights()) {
      decode_scaled(codec_tile, input_type_, input, task_.scale_in, weights);
    }
    const bool measures_each_adapter = merged != nullptr && context_.adapter_count > 1;
    Matrix by_adapter(measures_each_adapter ? static_cast<int64_t>(context_.adapter_count) : 0, delta.size());
    std::memset(delta.values, 0, delta.size() * sizeof(float));
    band.delta.add_to(delta, weights, measures_each_adapter ? &by_adapter : nullptr);

    if (!task_.compare && !encoder_.encode(codec_tile, output, weights, delta.values)) throw encode_error(delta.rows);
    if (merged == nullptr) return;
    decode_scaled(codec_tile, output_type_, output, task_.scale_out, merged);
    band.statistics.add_tile(weights, delta.values, by_adapter, merged, delta.size());
  }

  void decode_scaled(const CodecTile& codec_tile, const Type& type, const uint8_t* data,
                     const std::optional<ValueScale>& scale, float* values) const {
    codec_tile.decode(type, data, values);
    for (int64_t row = 0; row < codec_tile.rows && scale; ++row) {
      scale->multiply(codec_tile.elements(row), delta_.weights().row_length(), values + row * codec_tile.columns);
    }
  }

  Error encode_error(Range rows) const {
    if (!std::ranges::all_of(delta_.weights().values(rows).values, [](float value) { return std::isfinite(value); })) {
      return Error(code::kNotFinite, stored_.tensor.source()->label(), ": ", stored_.tensor.name(),
                   " holds NaN or infinity; the model is damaged");
    }
    return Error(code::kOverflow, "the result for ", stored_.tensor.name(), " is too large for ", output_type_.name)
        .with(remedy::kLowerStrength)
        .with(remedy::kWiderType);
  }

  const Task& task_;
  const RunContext& context_;
  TensorDelta delta_;
  const ModelTensor& stored_;
  const Type& input_type_;
  const Type& output_type_;
  bool has_output_buffer_;  // the output has a buffer of its own
  Encoder encoder_;
  Tiling tiling_;
  std::vector<State> states_;           // for each row of tiles
  std::vector<Statistics> statistics_;  // for each band, and added in order, so that threads change no digit
  Statistics unchanged_statistics_{context_.adapter_count};
  double changed_per_sampled_ = 1;
  double unchanged_per_sampled_ = 1;
};

}  // namespace

bool overwrites_its_input(const Task& task, const Tensor& input) {
  const uint8_t* source = input.source()->address();
  return task.sink && source != nullptr && task.sink->address() != nullptr &&
         task.sink->address() + task.offset == source + input.offset();
}

std::unique_ptr<Job> merge_job(const Task& task, const RunContext& context) {
  return std::make_unique<MergeJob>(task, context);
}

}  // namespace lorabake
