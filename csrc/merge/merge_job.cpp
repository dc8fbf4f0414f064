// A tensor that changes: read a band, then for each tile the delta and the encoder, then write the band.

#include <cmath>

#include "adapter/integer_term.h"
#include "base/cancellation.h"
#include "merge/encoder.h"
#include "merge/job.h"
#include "merge/measured_rows.h"
#include "merge/residual.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

uint8_t* reserve_bytes(std::vector<uint8_t>& buffer, int64_t bytes) {
  if (std::ssize(buffer) < bytes + kBlockPadding) buffer.resize(bytes + kBlockPadding);
  return buffer.data();
}

MeasuredRows::Scope scope_of(const Task& task, const ModelTensor& stored) {
  if (task.compare) return MeasuredRows::Scope::kAllWhole;
  return requantizes(task, stored) ? MeasuredRows::Scope::kAll : MeasuredRows::Scope::kTouched;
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
        in_integers_(encoder_.allows_integers() ? integer_term(delta_.pieces()) : nullptr),
        tiling_(encoder_.tiling()),
        measured_(delta_, tiling_, scope_of(task, stored_), context.adapter_count),
        statistics_(band_count(), Statistics(context.adapter_count)) {
    if (task.compare) residual_.emplace(task, stored_, tiling_, context.adapter_count);
  }

  int64_t band_count() const override { return divide_up(tiling_.tile_row_count(), tiling_.tile_rows_per_band()); }

  int64_t run_band(int64_t index, Workspace& workspace) override {
    const Range tile_rows =
        Range{index, index + 1}.scaled(tiling_.tile_rows_per_band()).intersect({0, tiling_.tile_row_count()});
    const Range elements = tiling_.rows(tile_rows).scaled(stored_.width);
    const int64_t bytes = output_type_.bytes(elements.size());
    if (context_.options.mode == Mode::kSample) {
      for (int64_t row = tile_rows.begin; row < tile_rows.end; ++row) {
        if (measured_.factor(row) > 0) compute({row, row + 1}, workspace, statistics_[index]);
      }
      return bytes;
    }
    if (residual_) {
      ResidualMeter::Band sums = residual_->start_band(tile_rows);
      compute(tile_rows, workspace, statistics_[index], &sums);
      residual_->finish_band(tile_rows, std::move(sums));
      return bytes;
    }
    const uint8_t* result = compute(tile_rows, workspace, statistics_[index]);
    if (task_.sink) task_.sink->write(task_.offset + output_type_.bytes(elements.begin), bytes, result);
    return bytes;
  }

  void finish(JobOutcome& outcome) const override {
    for (const Statistics& band : statistics_) outcome.statistics.add(band);
    outcome.statistics.add(measured_.unchanged_statistics());
    if (residual_) outcome.residual = residual_->result();
  }

 private:
  struct Band {
    int64_t first_index;
    uint8_t* input;
    uint8_t* output;
    BandDelta delta;
    Statistics& statistics;
    ResidualMeter::Band* residual;  // null unless the task compares
  };

  const uint8_t* compute(Range tile_rows, Workspace& workspace, Statistics& statistics,
                         ResidualMeter::Band* residual = nullptr) const {
    const Range rows = tiling_.rows(tile_rows);
    const Range elements = rows.scaled(stored_.width);
    uint8_t* input = reserve_bytes(workspace.input, input_type_.bytes(elements.size()));
    uint8_t* output = has_output_buffer_ ? reserve_bytes(workspace.output, output_type_.bytes(elements.size())) : input;
    delta_.weights().read_bytes(rows, input);
    if (task_.compare) task_.compare->read_bytes(elements, output);

    const Band band = {elements.begin, input, output, delta_.band(rows), statistics, residual};
    const auto [delta, weights, merged] = reserve_tiles(workspace.tiles, tiling_.largest_tile());
    // Down the band first, so that the panel of the right-hand factor stays in the cache.
    for (int64_t column = 0; column < stored_.width; column += tiling_.tile_columns()) {
      const Range columns = {column, std::min(column + tiling_.tile_columns(), stored_.width)};
      for (int64_t row = tile_rows.begin; row < tile_rows.end; ++row) {
        if (!measured_.is_changed(row)) continue;
        merge_tile(band, {tiling_.rows({row, row + 1}), columns, delta}, weights,
                   measured_.factor(row) > 0 ? merged : nullptr, measured_.factor(row));
      }
    }
    return output;
  }

  // Computes and encodes one tile. Given a buffer for the `merged` values, it measures the result too, as one in
  // `factor`.
  void merge_tile(const Band& band, const Tile& delta, float* weights, float* merged, double factor) const {
    cancellation_point();
    const CodecTile codec_tile = tiling_.codec_tile(delta);
    const uint8_t* input = band.input + input_type_.bytes(codec_tile.first_index - band.first_index);
    uint8_t* output = band.output + output_type_.bytes(codec_tile.first_index - band.first_index);
    if (merged != nullptr || encoder_.reads_weights() || band.delta.reads_weights()) {
      decode_scaled(codec_tile, input_type_, input, task_.scale_in, weights);
    }
    if (!task_.compare && !encode(band.delta, delta, codec_tile, weights, output))
      throw encode_error(delta_.weights(), delta.rows, output_type_);
    if (merged == nullptr) return;

    // The result is measured against a change that is computed anew, in f32, whichever way the encoder got its own.
    const bool measures_each_adapter = context_.adapter_count > 1;
    Matrix by_adapter(measures_each_adapter ? static_cast<int64_t>(context_.adapter_count) : 0, delta.size());
    band.delta.write(delta, weights, measures_each_adapter ? &by_adapter : nullptr);
    decode_scaled(codec_tile, output_type_, output, task_.scale_out, merged);
    if (residual_ && band.residual != nullptr) residual_->add_tile(*band.residual, delta, weights, by_adapter, merged);
    Statistics own(context_.adapter_count);
    own.add_tile(weights, delta.values, by_adapter, merged, delta.size());
    band.statistics.add(own, factor);
  }

  // By the quickest way. `delta` is room for the change.
  bool encode(const BandDelta& terms, const Tile& delta, const CodecTile& codec_tile, const float* weights,
              uint8_t* output) const {
    const bool is_reshaped = codec_tile.columns != delta.columns.size();
    if (const std::optional<Product> product = terms.product(delta);
        product && !is_reshaped && encoder_.takes(*product))
      return encoder_.encode(codec_tile, output, *product);
    if (in_integers_) {
      in_integers_->write(delta, weights);
    } else {
      terms.write(delta, weights);
    }
    return encoder_.encode(codec_tile, output, weights, delta.values);
  }

  void decode_scaled(const CodecTile& codec_tile, const Type& type, const uint8_t* data,
                     const std::optional<ValueScale>& scale, float* values) const {
    codec_tile.decode(type, data, values);
    for (int64_t row = 0; row < codec_tile.rows && scale; ++row) {
      scale->multiply(codec_tile.elements(row), delta_.weights().row_length(), values + row * codec_tile.columns);
    }
  }

  const Task& task_;
  const RunContext& context_;
  TensorDelta delta_;
  const ModelTensor& stored_;
  const Type& input_type_;
  const Type& output_type_;
  bool has_output_buffer_;  // the output has a buffer of its own
  Encoder encoder_;
  std::unique_ptr<Term> in_integers_;  // or null
  Tiling tiling_;
  MeasuredRows measured_;
  std::vector<Statistics> statistics_;  // for each band, and added in order, so that threads change no digit
  std::optional<ResidualMeter> residual_;
};

}  // namespace

std::array<float*, 3> reserve_tiles(std::vector<float>& buffer, int64_t tile_size) {
  constexpr int64_t kLine = 16;
  const int64_t pitch = divide_up(tile_size, kLine) * kLine;
  if (std::ssize(buffer) < 3 * pitch + kLine) buffer.resize(3 * pitch + kLine);
  void* start = buffer.data();
  size_t space = buffer.size() * sizeof(float);
  auto* first = static_cast<float*>(std::align(kLine * sizeof(float), 3 * pitch * sizeof(float), start, space));
  return {first, first + pitch, first + 2 * pitch};
}

bool overwrites_its_input(const Task& task, const Tensor& input) {
  const Tensor& stored = stored_tensor(input);
  const uint8_t* source = stored.source()->address();
  return task.sink && source != nullptr && task.sink->address() != nullptr &&
         task.sink->address() + task.offset == source + stored.offset();
}

Weights stable_weights(const Task& task, Weights weights) {
  if (overwrites_its_input(task, weights.tensor) && reads_across_bands(*weights.stored))
    weights.tensor = stored_snapshot(weights.tensor);
  return weights;
}

std::unique_ptr<Job> merge_job(const Task& task, const RunContext& context) {
  return std::make_unique<MergeJob>(task, context);
}

}  // namespace lorabake
