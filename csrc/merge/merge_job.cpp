// A tensor that changes: read a band, encode its change strip by strip, measure some of its rows, and write it.

#include <cmath>

#include "base/cancellation.h"
#include "merge/encoder.h"
#include "merge/job.h"
#include "merge/measured_rows.h"
#include "merge/product_encoder.h"
#include "merge/residual.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

constexpr int64_t kCacheLine = 64;

// Room that starts on a cache line.
template <class Word>
Word* reserve(std::vector<Word>& buffer, int64_t count) {
  const int64_t size = count + kCacheLine / int64_t{sizeof(Word)};
  if (std::ssize(buffer) < size) buffer.resize(size);
  void* start = buffer.data();
  size_t space = buffer.size() * sizeof(Word);
  return static_cast<Word*>(std::align(kCacheLine, count * sizeof(Word), start, space));
}

// Whether the codec can go from the input's bytes to the output's with no copy of either. Not in place, since an error
// is explained from the input.
bool is_direct(const Task& task, const RunContext& context, const Weights& weights, const Encoder& encoder) {
  const Tensor& input = weights.tensor;
  return context.options.mode == Mode::kMerge && task.sink && task.sink->host_bytes() != nullptr &&
         input.source()->host_bytes() != nullptr && input.strides().empty() && weights.stored->shape == input.shape() &&
         !task.compare && !encoder.takes_values() && !overwrites_its_input(task, input);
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
        is_direct_(is_direct(task, context, delta_.weights(), encoder_)),
        tiling_(encoder_.tiling()),
        products_(delta_, encoder_, tiling_),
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
    if (task_.sink && !is_direct_) task_.sink->write(task_.offset + output_type_.bytes(elements.begin), bytes, result);
    return bytes;
  }

  void finish(JobOutcome& outcome) const override {
    for (const Statistics& band : statistics_) outcome.statistics.add(band);
    outcome.statistics.add(measured_.unchanged_statistics());
    if (residual_) outcome.residual = residual_->result();
  }

 private:
  struct Band {
    Range tile_rows;
    int64_t first_index;
    BandDelta delta;
    std::array<float*, 3> tiles;
    const uint8_t* input = nullptr;  // where the output takes its place, only the rows that are measured
    uint8_t* output = nullptr;
  };

  Range bytes_in(const Band& band, int64_t tile_row) const {
    const Range elements = tiling_.rows({tile_row, tile_row + 1}).scaled(stored_.width);
    return {input_type_.bytes(elements.begin - band.first_index), input_type_.bytes(elements.end - band.first_index)};
  }

  void point_to_memory(Band& band) const {
    const Tensor& input = delta_.weights().tensor;
    band.input = input.source()->host_bytes() + input.offset() + input_type_.bytes(band.first_index);
    band.output = task_.sink->host_bytes() + task_.offset + input_type_.bytes(band.first_index);
    for (int64_t row = band.tile_rows.begin; row < band.tile_rows.end; ++row) {
      const Range bytes = bytes_in(band, row);
      if (!measured_.is_changed(row)) std::copy_n(band.input + bytes.begin, bytes.size(), band.output + bytes.begin);
    }
  }

  void read(Band& band, Workspace& workspace) const {
    const Range rows = tiling_.rows(band.tile_rows);
    uint8_t* input = reserve(workspace.input, input_type_.bytes(rows.size() * stored_.width));
    band.input = input;
    band.output = reserve(workspace.output, output_type_.bytes(rows.size() * stored_.width));
    delta_.weights().read_bytes(rows, has_output_buffer_ ? input : band.output);
    for (int64_t row = band.tile_rows.begin; row < band.tile_rows.end && !has_output_buffer_; ++row) {
      const Range bytes = bytes_in(band, row);
      if (measured_.factor(row) > 0) std::copy_n(band.output + bytes.begin, bytes.size(), input + bytes.begin);
    }
  }

  const uint8_t* compute(Range tile_rows, Workspace& workspace, Statistics& statistics,
                         ResidualMeter::Band* residual = nullptr) const {
    const Range rows = tiling_.rows(tile_rows);
    const Range elements = rows.scaled(stored_.width);
    Band band = {tile_rows, elements.begin, delta_.band(rows), reserve_tiles(workspace.tiles, tiling_.largest_tile())};
    if (is_direct_) {
      point_to_memory(band);
    } else {
      read(band, workspace);
    }
    if (task_.compare) {
      task_.compare->read_bytes(elements, band.output);
    } else {
      encode_band(band);
    }
    for_each_tile(band, tiling_.tile_columns(), [&](int64_t row, const Tile& tile) {
      if (measured_.factor(row) > 0) statistics.add(measure(band, tile, residual), measured_.factor(row));
    });
    return band.output;
  }

  // Down the band first, so that the panels of the right-hand factor stay in the cache.
  template <class Visit>
  void for_each_tile(const Band& band, int64_t width, Visit visit) const {
    for (int64_t column = 0; column < stored_.width; column += width) {
      const Range columns = {column, std::min(column + width, stored_.width)};
      for (int64_t row = band.tile_rows.begin; row < band.tile_rows.end; ++row) {
        if (measured_.is_changed(row)) visit(row, Tile{tiling_.rows({row, row + 1}), columns, band.tiles[0]});
      }
    }
  }

  void encode_band(const Band& band) const {
    const int64_t width = tiling_.tile_columns();
    for_each_tile(band, products_.strip_columns(), [&](int64_t /*row*/, const Tile& strip) {
      cancellation_point();
      const CodecTile place = tiling_.codec_tile(strip);
      if (const auto fits = products_.encode(band.delta, strip, output_at(band, place), source_at(band, place))) {
        check(*fits, strip);
        return;
      }
      for (int64_t column = strip.columns.begin; column < strip.columns.end; column += width)
        encode_tile(band, {strip.rows, strip.columns.intersect({column, column + width}), strip.values});
    });
  }

  void encode_tile(const Band& band, const Tile& delta) const {
    const CodecTile codec_tile = tiling_.codec_tile(delta);
    uint8_t* output = output_at(band, codec_tile);
    float* weights = band.tiles[1];
    if (encoder_.reads_weights() || band.delta.reads_weights())
      decode_scaled(codec_tile, input_type_, has_output_buffer_ || is_direct_ ? input_at(band, codec_tile) : output,
                    task_.scale_in, weights);
    if (const Term* in_integers = products_.in_integers()) {
      in_integers->write(delta, weights);
    } else {
      band.delta.write(delta, weights);
    }
    check(encoder_.encode(codec_tile, output, weights, delta.values, source_at(band, codec_tile)), delta);
  }

  void check(bool fits, const Tile& tile) const {
    if (!fits) throw encode_error(delta_.weights(), tile.rows, output_type_);
  }

  // Against a change that is computed anew, in f32, whichever way the encoder got its own.
  Statistics measure(const Band& band, const Tile& delta, ResidualMeter::Band* residual) const {
    cancellation_point();
    const CodecTile codec_tile = tiling_.codec_tile(delta);
    float* weights = band.tiles[1];
    float* merged = band.tiles[2];
    decode_scaled(codec_tile, input_type_, input_at(band, codec_tile), task_.scale_in, weights);
    decode_scaled(codec_tile, output_type_, output_at(band, codec_tile), task_.scale_out, merged);
    const bool measures_each_adapter = context_.adapter_count > 1;
    Matrix by_adapter(measures_each_adapter ? static_cast<int64_t>(context_.adapter_count) : 0, delta.size());
    band.delta.write(delta, weights, measures_each_adapter ? &by_adapter : nullptr);
    if (residual_ && residual != nullptr) residual_->add_tile(*residual, delta, weights, by_adapter, merged);
    Statistics own(context_.adapter_count);
    own.add_tile(weights, delta.values, by_adapter, merged, delta.size());
    return own;
  }

  const uint8_t* input_at(const Band& band, const CodecTile& tile) const {
    return band.input + input_type_.bytes(tile.first_index - band.first_index);
  }

  const uint8_t* source_at(const Band& band, const CodecTile& tile) const {
    return is_direct_ ? input_at(band, tile) : nullptr;
  }

  uint8_t* output_at(const Band& band, const CodecTile& tile) const {
    return band.output + output_type_.bytes(tile.first_index - band.first_index);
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
  bool is_direct_;
  Tiling tiling_;
  ProductEncoder products_;
  MeasuredRows measured_;
  std::vector<Statistics> statistics_;  // for each band, and added in order, so that threads change no digit
  std::optional<ResidualMeter> residual_;
};

}  // namespace

std::array<float*, 3> reserve_tiles(std::vector<float>& buffer, int64_t tile_size) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  const int64_t pitch = divide_up(tile_size, kLine) * kLine;
  float* first = reserve(buffer, 3 * pitch);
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
