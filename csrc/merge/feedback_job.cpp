// A tensor whose inputs are known. A band is some whole rows of one expert. They are rounded as usual, strip by strip,
// which refuses what does not fit and finds scales; the feedback kernels then round them all again, together.

#include "merge/feedback_job.h"

#include <cmath>
#include <cstring>
#include <mutex>
#include <span>
#include <utility>

#include "base/cancellation.h"
#include "merge/encoder.h"
#include "merge/hessian.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

constexpr int64_t kStripRows = 16;
// A thread holds twelve bytes for each weight of its band. Fewer rows give the multiplier less choice.
constexpr int64_t kMaxFeedbackBandWeights = 1 << 21;
constexpr int64_t kMinBandRows = 128;

// A change of several percent of the weights costs more in noise to keep whole than its last part is worth. So `kept`
// may fall short by (the change's relative size / kSlackSize)⁴, up to kMaxSlack.
constexpr double kSlackSize = 0.06;
constexpr double kMaxSlack = 0.25;

float slack_for(double change_squares, double target_squares) {
  const double slack = std::pow(change_squares / (target_squares * kSlackSize * kSlackSize), 2);
  return slack < kMaxSlack ? slack : kMaxSlack;
}

const FeedbackCodec* find_feedback_codec(const Type& type) {
  const FeedbackKernels& table = feedback_kernels();
  const std::span codecs(table.codecs, table.codec_count);
  const auto found = std::ranges::find_if(codecs, [&](const FeedbackCodec& codec) { return type.name == codec.type; });
  return found == codecs.end() ? nullptr : &*found;
}

// The height that cuts the rows into the fewest bands, of whole panels and nearly equal.
int64_t band_height(int64_t rows, int64_t width) {
  const int64_t most =
      std::clamp(kMaxFeedbackBandWeights / width / kPanelRows * kPanelRows, kMinBandRows, kMaxBandRows);
  return divide_up(divide_up(rows, divide_up(rows, most)), kPanelRows) * kPanelRows;
}

class FeedbackJob final : public Job {
 public:
  FeedbackJob(const Task& task, const RunContext& context, const FeedbackCodec& codec)
      : task_(task),
        context_(context),
        codec_(codec),
        delta_(context.weights, context.weights[task.tensor], context.device),
        stored_(*delta_.weights().stored),
        type_(output_type(task, stored_)),
        requantizes_(requantizes(task, stored_)),
        encoder_(task, delta_, Rounding::kAuto),
        width_(stored_.width),
        row_bytes_(type_.bytes(width_)),
        expert_rows_(stored_.rows() / std::ssize(task.hessians)),
        band_rows_(band_height(expert_rows_, width_)),
        expert_bands_(divide_up(expert_rows_, band_rows_)),
        hessians_(task.hessians.size()),
        statistics_(band_count(), Statistics(context.adapter_count)) {}

  int64_t band_count() const override { return std::ssize(task_.hessians) * expert_bands_; }

  int64_t run_band(int64_t index, Workspace& workspace) override {
    const int64_t expert = index / expert_bands_;
    const int64_t first = expert * expert_rows_ + index % expert_bands_ * band_rows_;
    const Range rows = {first, std::min(first + band_rows_, (expert + 1) * expert_rows_)};
    const int64_t bytes = rows.size() * row_bytes_;
    workspace.input.resize(stored_.tensor.type().bytes(rows.size() * width_));
    workspace.output.resize(bytes);
    const Band band = {rows, workspace.input.data(), workspace.output.data(), delta_.band(rows)};
    delta_.weights().read_bytes(rows, band.input);
    if (!requantizes_) std::memcpy(band.output, band.input, bytes);

    if (requantizes_ || delta_.touches(rows)) {
      if (task_.hessians[expert]) {
        round_with_feedback(band, expert, workspace.tiles);
      } else {
        round_plainly(band);
      }
    }
    measure(band, statistics_[index]);
    if (task_.sink) task_.sink->write(task_.offset + first * row_bytes_, bytes, band.output);
    return bytes;
  }

  void finish(JobOutcome& outcome) const override {
    for (const Statistics& band : statistics_) outcome.statistics.add(band);
  }

 private:
  struct Band {
    Range rows;
    uint8_t* input;
    uint8_t* output;
    BandDelta delta;
  };

  struct Strip {
    CodecTile tile;
    int64_t first;  // among the band's rows
    float* weights;
    float* changes;
    const Matrix& by_adapter;
  };

  // Computes the base and the change of each strip, which `visit` may overwrite.
  template <class Visit>
  void for_each_strip(const Band& band, bool parts_adapters, Visit visit) const {
    Matrix weights(kStripRows, width_);
    Matrix changes(kStripRows, width_);
    const Type& input_type = stored_.tensor.type();
    for (int64_t first = 0; first < band.rows.size(); first += kStripRows) {
      cancellation_point();
      const Range rows = band.rows.intersect({band.rows.begin + first, band.rows.begin + first + kStripRows});
      const CodecTile tile = {rows.size(), width_, rows.begin * width_, width_};
      decode_scaled(tile, input_type, band.input + input_type.bytes(first * width_), task_.scale_in, weights.row(0));
      Matrix by_adapter(parts_adapters ? static_cast<int64_t>(context_.adapter_count) : 0, tile.size());
      band.delta.write({rows, {0, width_}, changes.row(0)}, weights.row(0), parts_adapters ? &by_adapter : nullptr);
      visit(Strip{tile, first, weights.row(0), changes.row(0), by_adapter});
    }
  }

  void decode_scaled(const CodecTile& tile, const Type& type, const uint8_t* data,
                     const std::optional<ValueScale>& scale, float* values) const {
    tile.decode(type, data, values);
    if (scale) scale->multiply({tile.first_index, tile.first_index + tile.size()}, width_, values);
  }

  void round_plainly(const Band& band) const {
    for_each_strip(band, false, [&](const Strip& strip) {
      if (!encoder_.encode(strip.tile, band.output + strip.first * row_bytes_, strip.weights, strip.changes))
        throw encode_error(delta_.weights(), band.rows, type_);
    });
  }

  void round_with_feedback(const Band& band, int64_t expert, std::vector<float>& buffer) {
    const std::shared_ptr<const Hessian> hessian = hessian_of(expert);
    const HessianFactors factors = hessian->factors();
    FeedbackBand unpacked = lay_out(band.rows, factors.rank, buffer);
    std::vector<uint8_t> is_changed(band.rows.size());
    std::vector<uint8_t> plain(kStripRows * row_bytes_);
    const float* importance =
        task_.importance.empty() ? nullptr : &task_.importance[expert * width_ % std::ssize(task_.importance)];
    Matrix sums(kStripRows, width_);
    double change_squares = 0;
    double target_squares = 0;
    for_each_strip(band, false, [&](const Strip& strip) {
      const CodecTile& tile = strip.tile;
      for (int64_t row = 0; row < tile.rows; ++row) {
        const std::span changes(strip.changes + row * width_, width_);
        is_changed[strip.first + row] = requantizes_ || std::ranges::any_of(changes, [](float x) { return x != 0; });
      }
      // The output holds the old blocks. As in a plain merge, their scales take the change along the weights.
      uint8_t* old = requantizes_ ? nullptr : band.output + strip.first * row_bytes_;
      std::copy_n(strip.weights, tile.size(), sums.row(0));
      float* targets = sums.row(0);
      kernels().add_scaled(targets, strip.changes, 1, tile.size());
      if (!encoder_.grow(tile, old, strip.weights, strip.changes))
        throw encode_error(delta_.weights(), band.rows, type_);
      for (float* values : {targets, strip.changes}) {
        if (task_.scale_out)
          task_.scale_out->divide({tile.first_index, tile.first_index + tile.size()}, width_, values);
      }
      // Given blocks of zeros, the codec searches for new scales.
      std::ranges::fill(plain, 0);
      if (old != nullptr) std::memcpy(plain.data(), old, tile.rows * row_bytes_);
      if (!find_codec(type_)->encode({plain.data(), row_bytes_, old != nullptr ? strip.changes : targets, tile.rows,
                                      width_, encoder_.seed(), tile.first_index, width_, importance, Rounding::kAuto}))
        throw encode_error(delta_.weights(), band.rows, type_);
      // Much of a replacement's change only undoes the base's own rounding, which no merge can keep.
      if (stored_.is_replaced()) std::fill_n(strip.changes, tile.size(), 0);
      change_squares += kernels().dot(strip.changes, strip.changes, tile.size());
      target_squares += kernels().dot(targets, targets, tile.size());
      codec_.unpack({strip.first, tile.rows, row_bytes_, old, plain.data(), targets, strip.changes}, unpacked);
    });
    unpacked.slack = slack_for(change_squares, target_squares);
    codec_.round(factors, unpacked);
    codec_.pack(unpacked, 0, band.rows.size(), is_changed.data(), band.output, row_bytes_);
  }

  // Shared by the bands in flight, and dropped when the next expert's is read.
  std::shared_ptr<const Hessian> hessian_of(int64_t expert) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const Hessian> hessian = hessians_[expert].lock();
    const std::optional<Tensor>& table = task_.hessians[expert];
    if (!hessian && table)
      hessians_[expert] = latest_ = hessian = std::make_shared<const Hessian>(*table, width_, codec_.sub_block_weights);
    return hessian;
  }

  // Cuts a band's arrays out of `buffer`, zeroed, each starting on a cache line.
  FeedbackBand lay_out(Range rows, int64_t rank, std::vector<float>& buffer) const {
    constexpr size_t kLineBytes = 64;
    const int64_t panels = divide_up(rows.size(), kPanelRows);
    const int64_t blocks = width_ / type_.block_weights;
    const int64_t sub_blocks = width_ / codec_.sub_block_weights;
    const int64_t scratch = (kMaxSubBlocks + 2) * rank * kPanelRows;
    const int64_t size = panels * kPanelRows * (3 * width_ + 2 * blocks + 2 * sub_blocks + 2 * rank) + scratch;
    buffer.assign(size + kLineBytes / sizeof(float), 0);
    void* start = buffer.data();
    size_t space = buffer.size() * sizeof(float);
    auto* next = static_cast<float*>(std::align(kLineBytes, size * sizeof(float), start, space));
    const auto take = [&](int64_t entries) { return std::exchange(next, next + panels * kPanelRows * entries); };
    return {.panels = panels,
            .columns = width_,
            .errors = take(width_),
            .changes = take(width_),
            .quants = take(width_),
            .scales = take(blocks),
            .minimums = take(blocks),
            .sub_scales = take(sub_blocks),
            .sub_minimums = take(sub_blocks),
            .state = take(rank),
            .change_state = take(rank),
            .scratch = next,
            .seed = encoder_.seed(),
            .first_row = rows.begin,
            .slack = 0};
  }

  void measure(const Band& band, Statistics& statistics) const {
    Matrix merged(kStripRows, width_);
    for_each_strip(band, context_.adapter_count > 1, [&](const Strip& strip) {
      decode_scaled(strip.tile, type_, band.output + strip.first * row_bytes_, task_.scale_out, merged.row(0));
      statistics.add_tile(strip.weights, strip.changes, strip.by_adapter, merged.row(0), strip.tile.size());
    });
  }

  const Task& task_;
  const RunContext& context_;
  const FeedbackCodec& codec_;
  TensorDelta delta_;
  const ModelTensor& stored_;
  const Type& type_;
  bool requantizes_;
  Encoder encoder_;
  int64_t width_;
  int64_t row_bytes_;
  int64_t expert_rows_;
  int64_t band_rows_;
  int64_t expert_bands_;
  std::mutex mutex_;  // of the next two
  std::vector<std::weak_ptr<const Hessian>> hessians_;
  std::shared_ptr<const Hessian> latest_;
  std::vector<Statistics> statistics_;  // for each band, and added in order, so that threads change no digit
};

}  // namespace

std::unique_ptr<Job> feedback_job(const Task& task, const RunContext& context) {
  const Weights& weights = context.weights[task.tensor];
  const ModelTensor& stored = *weights.stored;
  const FeedbackCodec* codec = task.hessians.empty() ? nullptr : find_feedback_codec(output_type(task, stored));
  if (codec == nullptr || task.compare || context.options.mode != Mode::kMerge ||
      context.options.rounding != Rounding::kAuto)
    return nullptr;
  // The columns must be the inputs', and no band may read what another has overwritten.
  if (stored.width != weights.row_length() || stored.tensor.elements() == 0 ||
      (overwrites_its_input(task, weights.tensor) && reads_across_bands(stored)))
    return nullptr;
  if (stored.rows() % std::ssize(task.hessians) != 0) {
    throw Error(code::kShapeMismatch, stored.tensor.name(), " has ", stored.rows(), " rows, which ",
                task.hessians.size(), " Hessians cannot share");
  }
  return std::make_unique<FeedbackJob>(task, context, *codec);
}

}  // namespace lorabake
