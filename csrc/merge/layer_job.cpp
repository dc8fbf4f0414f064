// A quantized layer that keeps its format. Its tiles are whole rows, since a row's scale depends on all of its change.
//
// The change is computed against the real weights, whatever the algorithm, and then rotated like the codes; of
// a product, only the right factor is. Bands write the codes. The scales are written last, so that a merge in place can
// read the old ones until then.

#include <cmath>
#include <map>
#include <utility>

#include "adapter/integer_term.h"
#include "base/cancellation.h"
#include "merge/encoder.h"
#include "merge/job.h"
#include "merge/measured_rows.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

Extent joined(const Extent& first, const Extent& second) {
  return {std::min(first.least, second.least), std::max(first.greatest, second.greatest),
          first.is_finite && second.is_finite, first.is_changed || second.is_changed};
}

std::vector<uint8_t> bytes_of(const ScaleMatrix& matrix) {
  const std::optional<Tensor>& tensor = matrix.tensor();
  std::vector<uint8_t> bytes(tensor ? tensor->bytes() : 0);
  if (tensor) tensor->read_bytes({0, tensor->elements()}, bytes.data());
  return bytes;
}

class LayerJob final : public Job {
 public:
  LayerJob(const Task& task, const RunContext& context)
      : task_(task),
        context_(context),
        delta_(context.weights, stable_weights(task, context.weights[task.tensor]), context.device),
        layer_(*layer_behind(delta_.weights().tensor)),
        width_(layer_.columns()),
        tiling_(layer_.rows(), width_, width_, true, 8),
        rotated_(rotated_products()),
        seed_(seed_of(delta_)),
        scales_(bytes_of(layer_.scales)),
        block_scales_(bytes_of(layer_.block_scales)),
        shared_scale_(choose_shared_scale()),
        measured_(delta_, tiling_, rescales_all_rows() ? MeasuredRows::Scope::kAll : MeasuredRows::Scope::kTouched,
                  context.adapter_count),
        statistics_(band_count(), Statistics(context.adapter_count)) {
    if (shared_scale_ && !scales_.empty()) layer_.scales.write({0, 1}, {*shared_scale_}, scales_.data());
  }

  int64_t band_count() const override { return divide_up(tiling_.tile_row_count(), tiling_.tile_rows_per_band()); }

  int64_t run_band(int64_t index, Workspace& workspace) override {
    const Range tile_rows = tile_rows_of(index);
    const Range rows = tiling_.rows(tile_rows);
    LayerRows band = layer_.read(rows, std::move(workspace.input));
    const BandDelta delta = delta_.band(rows);
    for (int64_t row = tile_rows.begin; row < tile_rows.end; ++row) {
      const double factor = measured_.factor(row);
      if (context_.options.mode == Mode::kSample ? factor > 0 : measured_.is_changed(row))
        merge_tile(band, delta, tiling_.rows({row, row + 1}), workspace, factor, statistics_[index]);
    }
    if (writes()) write(band, workspace.output);
    workspace.input = std::move(band.codes);
    return rows.size() * layer_.codes.columns();
  }

  void finish(JobOutcome& outcome) const override {
    for (const Statistics& band : statistics_) outcome.statistics.add(band);
    outcome.statistics.add(measured_.unchanged_statistics());
    if (!writes()) return;
    auto place = task_.scale_places.begin();
    for (const std::vector<uint8_t>* bytes : {&scales_, &block_scales_}) {
      if (bytes->empty()) continue;
      place->sink->write(place->offset, std::ssize(*bytes), bytes->data());
      ++place;
    }
  }

 private:
  bool writes() const { return task_.sink && context_.options.mode == Mode::kMerge; }

  Range tile_rows_of(int64_t band) const {
    return Range{band, band + 1}.scaled(tiling_.tile_rows_per_band()).intersect({0, tiling_.tile_row_count()});
  }

  std::unique_ptr<Term> rotated_products() const {
    std::vector<LowRankPiece> pieces;
    for (const PackedPiece* piece : delta_.pieces()) {
      Matrix& down = pieces.emplace_back(piece->unpacked(width_)).down;
      layer_.rotate(down.values.data(), std::ssize(down.values));
    }
    if (pieces.empty()) return nullptr;
    std::unique_ptr<Term> exact = low_rank_term(std::move(pieces));
    std::vector<const PackedPiece*> packed;
    for (const PackedPiece& piece : *exact->pieces()) packed.push_back(&piece);
    std::unique_ptr<Term> quick = context_.options.rounding == Rounding::kNearest ? nullptr : IntegerTerm::of(packed);
    return std::move(quick ? quick : exact);
  }

  // The change of some rows, rotated like the codes. `weights` is room for the base.
  void compute_change(LayerRows& band, const BandDelta& delta, const Tile& change, float* weights) const {
    cancellation_point();
    if (rotated_) {
      rotated_->write(change, nullptr);
      return;
    }
    if (delta.reads_weights()) layer_.decode(band, change.rows, weights);
    delta.write(change, weights);
    layer_.rotate(change.values, change.size());
  }

  // Where its change takes a row.
  Extent extent_of(LayerRows& band, int64_t row, const float* change) const {
    const Extent extent = layer_kernels().extent(layer_.row_of(band, row), change);
    if (!extent.is_finite) throw encode_error(delta_.weights(), {row, row + 1}, layer_.codes.type());
    return extent;
  }

  // The scale under which the levels reach every target. It grows by no more than that takes, which moves no weight
  // further than the one that needed it. Under E4M3 scales of blocks, a power of two moves none at all.
  float scale_for(const Extent& extent, float scale) const {
    const Levels& levels = layer_.levels;
    const auto covers = [&](float tried) {
      return levels.lowest * tried <= extent.least && extent.greatest <= levels.highest * tried;
    };
    const bool only_doubles = !block_scales_.empty() && !levels.are_whole;
    const bool is_too_wide = !only_doubles && covers(scale / 2);
    if (!extent.is_changed || (covers(scale) && !is_too_wide)) return scale;
    float needed = std::max(extent.least / levels.lowest, extent.greatest / levels.highest);
    if (only_doubles && scale > 0) needed = scale * std::exp2(std::ceil(std::log2(std::max(needed / scale, 2.0F))));
    if (scales_.empty() || !(needed <= layer_.scales.grid().largest))
      throw encode_error(delta_.weights(), {}, layer_.codes.type());
    return layer_kernels().round_up(layer_.scales.grid(), needed);
  }

  // A scale for all rows takes a pass of its own over the change.
  std::optional<float> choose_shared_scale() const {
    if (scales_.empty() || !layer_.scales.is_shared()) return std::nullopt;
    Extent whole = {0, 0, true, false};
    Workspace workspace;
    const auto [values, weights, unused] = reserve_tiles(workspace.tiles, tiling_.largest_tile());
    for (int64_t index = 0; index < band_count(); ++index) {
      const Range tile_rows = tile_rows_of(index);
      LayerRows band = layer_.read(tiling_.rows(tile_rows), std::move(workspace.input));
      const BandDelta delta = delta_.band(band.rows);
      for (int64_t tile_row = tile_rows.begin; tile_row < tile_rows.end; ++tile_row) {
        const Tile change = {tiling_.rows({tile_row, tile_row + 1}), {0, width_}, values};
        compute_change(band, delta, change, weights);
        for (int64_t row = change.rows.begin; row < change.rows.end; ++row)
          whole = joined(whole, extent_of(band, row, change.at(row, 0)));
      }
      workspace.input = std::move(band.codes);
    }
    return scale_for(whole, layer_.scales.read({0, 1}).front());
  }

  bool rescales_all_rows() const { return shared_scale_ && *shared_scale_ != layer_.scales.read({0, 1}).front(); }

  // With a `factor`, it measures the result too, as one in so many.
  void merge_tile(LayerRows& band, const BandDelta& delta, Range rows, Workspace& workspace, double factor,
                  Statistics& statistics) const {
    const auto [values, weights, merged] = reserve_tiles(workspace.tiles, tiling_.largest_tile());
    const Tile change = {rows, {0, width_}, values};
    compute_change(band, delta, change, weights);
    const bool is_measured = factor > 0;
    if (is_measured) layer_.decode(band, rows, weights);
    round_rows(band, change);
    if (!is_measured) return;

    // The statistics need the real change.
    const bool measures_each_adapter = context_.adapter_count > 1;
    Matrix by_adapter(measures_each_adapter ? static_cast<int64_t>(context_.adapter_count) : 0, change.size());
    delta.write(change, weights, measures_each_adapter ? &by_adapter : nullptr);
    layer_.decode(band, rows, merged);
    Statistics own(context_.adapter_count);
    own.add_tile(weights, values, by_adapter, merged, change.size());
    statistics.add(own, factor);
  }

  void round_rows(LayerRows& band, const Tile& change) const {
    RowRounding rounding = {0, layer_.block_scales.grid(), context_.options.rounding != Rounding::kNearest, seed_, 0};
    for (int64_t row = change.rows.begin; row < change.rows.end; ++row) {
      const Extent extent = extent_of(band, row, change.at(row, 0));
      float& scale = band.scales[row - band.rows.begin];
      rounding.new_scale = shared_scale_ ? *shared_scale_ : scale_for(extent, scale);
      rounding.first_index = row * width_;
      if (!extent.is_changed && rounding.new_scale == scale) continue;
      layer_kernels().round(layer_.row_of(band, row), change.at(row, 0), rounding);
      scale = rounding.new_scale;
    }
  }

  void write(const LayerRows& band, std::vector<uint8_t>& packed) {
    if (!scales_.empty() && !shared_scale_) layer_.scales.write(band.rows, band.scales, scales_.data());
    if (!block_scales_.empty()) layer_.block_scales.write(band.rows, band.block_scales, block_scales_.data());
    const Range bytes = band.rows.scaled(layer_.codes.columns());
    const std::optional<Nibbles>& nibbles = layer_.format->nibbles;
    if (nibbles) {
      packed.resize(bytes.size());
      layer_kernels().pack(*nibbles, band.codes.data(), packed.data(), bytes.size());
    }
    task_.sink->write(task_.offset + bytes.begin, bytes.size(), nibbles ? packed.data() : band.codes.data());
  }

  const Task& task_;
  const RunContext& context_;
  TensorDelta delta_;
  const QuantizedLayer& layer_;
  int64_t width_;
  Tiling tiling_;
  std::unique_ptr<Term> rotated_;  // null: each row of the change is rotated
  uint64_t seed_;
  // The bytes of the result's scale tensors, of which each band writes its own. Empty where the format has none.
  std::vector<uint8_t> scales_;
  std::vector<uint8_t> block_scales_;
  std::optional<float> shared_scale_;
  MeasuredRows measured_;
  std::vector<Statistics> statistics_;  // for each band, and added in order, so that threads change no digit
};

}  // namespace

void hand_over_scales(const LoraModel& model, std::vector<Task>& tasks) {
  std::map<size_t, Task*> by_tensor;
  for (Task& task : tasks) by_tensor.emplace(task.tensor, &task);
  for (Task& task : tasks) {
    const ModelTensor& stored = model.tensors().at(task.tensor);
    if (!keeps_layer_format(task, stored) || stored.patches.empty()) continue;
    const QuantizedLayer& layer = *layer_behind(stored.tensor);
    if (stored.shape != stored.tensor.shape() || stored.width != layer.columns()) {
      throw Error(code::kUnsupported, stored.tensor.name(), " is ", layer.label(), ", and so cannot change its shape")
          .with(remedy::kWiderType);
    }
    if (!task.sink) continue;
    for (const Tensor& scale : layer.scale_tensors()) {
      const auto found = by_tensor.find(model.index_of(stored.role, scale.name()));
      if (found == by_tensor.end() || !found->second->sink ||
          !is_plain_copy(*found->second, model.tensors()[found->first])) {
        throw Error(code::kUnsupported, scale.name(), " can change only together with ", stored.tensor.name());
      }
      Task& copy = *found->second;
      copy.sink->check(copy.offset, scale.bytes());
      task.scale_places.push_back({std::exchange(copy.sink, nullptr), copy.offset});
    }
  }
}

std::unique_ptr<Job> layer_job(const Task& task, const RunContext& context) {
  return std::make_unique<LayerJob>(task, context);
}

}  // namespace lorabake
