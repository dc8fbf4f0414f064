#include "merge/encoder.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "merge/scale_bias.h"
#include "quant/codec.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

// Floats are rounded to nearest, as in PEFT, unless that would keep less of the change than this.
constexpr double kMinKeptByNearest = 0.9;
constexpr int64_t kProbeRuns = 48;
constexpr int64_t kSuperBlock = 256;

void check_importance(const Task& task, const ModelTensor& stored, int64_t row_length) {
  const int64_t count = std::ssize(task.importance);
  if (count % row_length != 0 || element_count(stored.shape) % count != 0) {
    throw Error(code::kShapeMismatch, "the importance matrix has ", count, " values for ", stored.tensor.name(),
                ", whose rows have ", row_length, "; it was made for another model");
  }
  if (!std::ranges::all_of(task.importance, [](float value) { return value >= 0 && value < 1e20F; })) {
    throw Error(code::kNotFinite, "the importance matrix has a negative or non-finite value for ",
                stored.tensor.name());
  }
}

// Each expert's columns, scaled to a mean of 1. One that the calibration text never reached has equal columns.
std::vector<float> relative_to_mean(std::vector<float> importance, int64_t row_length) {
  for (auto row = importance.begin(); row != importance.end(); row += row_length) {
    const double mean = std::accumulate(row, row + row_length, 0.0) / row_length;
    std::transform(row, row + row_length, row, [mean](float value) { return mean > 0 ? value / mean : 1; });
  }
  return importance;
}

}  // namespace

uint64_t seed_of(const TensorDelta& delta) {
  constexpr int64_t kWeightsHashed = 1 << 15;
  const Weights& weights = delta.weights();
  const ModelTensor& stored = *weights.stored;
  if (stored.patches.empty()) return 0;
  const int64_t first =
      std::min(stored.patches.front().placement().rows.stored.begin * stored.input_width, weights.tensor.elements());
  const Range elements = Range{first, first + kWeightsHashed}
                             .aligned(weights.tensor.type().block_weights)
                             .intersect({0, weights.tensor.elements()});
  std::vector<uint8_t> data(weights.tensor.type().bytes(elements.size()));
  weights.tensor.read_bytes(elements, data.data());
  Hash hash;
  hash.add(delta.content_hash());
  hash.add(data.data(), data.size());
  return hash.value();
}

bool keeps_layer_format(const Task& task, const ModelTensor& stored) {
  return task.type == nullptr && !task.compare && layer_behind(stored.tensor) != nullptr;
}

const Type& output_type(const Task& task, const ModelTensor& stored) {
  if (task.compare) return task.compare->type();
  return task.type != nullptr ? *task.type : stored.tensor.type();
}

bool requantizes(const Task& task, const ModelTensor& stored) {
  return &output_type(task, stored) != &stored.tensor.type() || task.scale_in != task.scale_out;
}

void check_encodable(const Task& task, const ModelTensor& stored, Rounding rounding) {
  const Type& type = output_type(task, stored);
  const std::string& name = stored.tensor.name();
  const int64_t row_length = stored.shape.empty() ? 1 : stored.shape.back();
  if (!type.encodable) throw Error(code::kUnsupported, name, " cannot be written as ", type.name);
  if (row_length % type.block_weights != 0) {
    throw Error(code::kUnsupported, name, " has rows of ", row_length, " weights, but ", type.name,
                " needs a multiple of ", type.block_weights, "; choose another type");
  }
  if (type.needs_importance && task.importance.empty()) {
    throw Error(code::kUnsupported, name, " cannot be written as ", type.name, " without an importance matrix")
        .with(remedy::kImatrix)
        .with(remedy::kWiderType);
  }
  if (rounding == Rounding::kStochastic && find_codec(type) == nullptr && !stored.patches.empty()) {
    throw Error(code::kUnsupported, name, " is ", type.name, ", which has no unbiased rounding")
        .with(remedy::kWiderType);
  }
  if (!task.importance.empty()) check_importance(task, stored, row_length);
}

Error encode_error(const Weights& weights, Range rows, const Type& type) {
  const Tensor& tensor = weights.stored->tensor;
  if (!std::ranges::all_of(weights.values(rows).values, [](float value) { return std::isfinite(value); })) {
    return Error(code::kNotFinite, tensor.source()->label(), ": ", tensor.name(),
                 " holds NaN or infinity; the model is damaged");
  }
  return Error(code::kOverflow, "the result for ", tensor.name(), " is too large for ", type.name)
      .with(remedy::kLowerStrength)
      .with(remedy::kWiderType);
}

Encoder::Encoder(const Task& task, const TensorDelta& delta, Rounding rounding)
    : task_(task),
      stored_(*delta.weights().stored),
      type_(output_type(task, stored_)),
      row_length_(delta.weights().row_length()),
      needs_whole_rows_(delta.needs_whole_rows()),
      requantizes_(requantizes(task, stored_)),
      rounding_(choose_rounding(delta, rounding)),
      codec_(type_.is_blocked() && rounding_ == Rounding::kNearest ? nullptr : find_codec(type_)),
      takes_growth_(codec_ != nullptr && codec_->can_grow && !requantizes_ && !task.scale_out &&
                    rounding_ != Rounding::kStochastic && may_follow_rows(delta)),
      seed_(rounding_ == Rounding::kNearest ? 0 : seed_of(delta)),
      relative_importance_(relative_to_mean(task.importance, row_length_)) {}

Rounding Encoder::choose_rounding(const TensorDelta& delta, Rounding asked) const {
  if (find_codec(type_) == nullptr) return Rounding::kNearest;
  // Given blocks of zeros, the codec searches for new scales. For the types with sub-scales its search is as good as
  // ggml's and many times faster; with an importance matrix, ggml's is the one that was tuned on models.
  const bool narrows = type_.bits() < stored_bits(stored_.tensor);
  if (asked == Rounding::kAuto && narrows && type_.block_weights == kSuperBlock && task_.importance.empty())
    return asked;
  if (stored_.patches.empty()) return Rounding::kNearest;
  if (asked != Rounding::kAuto) return asked;
  // A replacement's values, and those of a finer type, lie anywhere between the new quants: nearest has no bias then.
  if (stored_.is_replaced() || narrows) return Rounding::kNearest;
  if (type_.is_blocked() && requantizes_) return Rounding::kStochastic;
  // Flips alone cannot make the outermost weights grow, and would put too much into the rest of the change instead.
  if (type_.is_blocked() && !find_codec(type_)->can_grow && may_follow_rows(delta)) return Rounding::kStochastic;
  if (type_.is_blocked()) {
    const bool would_be_biased = std::ranges::any_of(stored_.patches, may_follow_columns) ||
                                 (task_.importance.empty() && are_rows_alike(delta.weights()));
    return would_be_biased ? Rounding::kAutoUnamplified : Rounding::kAuto;
  }
  if (type_.block_bytes == sizeof(float)) return Rounding::kNearest;
  return kept_by_nearest(delta.sample(kProbeRuns)) < kMinKeptByNearest ? Rounding::kStochastic : Rounding::kNearest;
}

// Where a few rows hold most of the change, they must not hide the loss of all the others: the mean row counts too.
double Encoder::kept_by_nearest(const RowSample& sample) const {
  Matrix weights = sample.weights;
  Matrix delta = sample.delta;
  if (const std::optional<ValueScale>& scale = task_.scale_out) {
    int64_t row = 0;
    for (const Range run : sample.runs) {
      for (Matrix* matrix : {&weights, &delta}) scale->divide(run.scaled(stored_.width), row_length_, matrix->row(row));
      row += run.size();
    }
  }
  const int64_t count = std::ssize(weights.values);
  Matrix result = weights;
  result.add(delta, 1);
  std::vector<uint8_t> data(type_.bytes(count));
  find_codec(type_)->encode({data.data(), 0, result.values.data(), 1, count, 0, 0, 0, nullptr, Rounding::kNearest});
  decode(type_, data.data(), result.values.data(), count);
  result.add(weights, -1);

  double intended = 0;
  double achieved = 0;
  double changed_runs = 0;
  double kept_in_runs = 0;
  for (int64_t run = 0, row = 0; run < std::ssize(sample.runs); row += sample.runs[run++].size()) {
    const int64_t size = sample.runs[run].size() * stored_.width;
    const double change = kernels().dot(delta.row(row), delta.row(row), size);
    if (change == 0) continue;
    const double moved = kernels().dot(result.row(row), delta.row(row), size);
    const double factor = sample.factors[run];
    intended += factor * change;
    achieved += factor * moved;
    changed_runs += factor;
    kept_in_runs += factor * moved / change;
  }
  if (intended == 0) return 1;
  return sample.is_even ? achieved / intended : std::min(achieved / intended, kept_in_runs / changed_runs);
}

Tiling Encoder::tiling() const {
  const Type& input = stored_.tensor.type();
  const double bits = std::max(input.bits(), type_.bits());
  // Importance goes by stored rows, and with it ggml looks at a whole row to quantize any of it.
  if (type_.is_blocked() && !task_.importance.empty() && (codec_ == nullptr || stored_.width != row_length_)) {
    return {stored_.rows(), stored_.width, row_length_, true, bits};
  }
  const int64_t block_weights = std::max(input.block_weights, type_.block_weights);
  if (needs_whole_rows_ && stored_.width % block_weights == 0)
    return {stored_.rows(), stored_.width, stored_.width, true, bits};
  return {stored_.rows(), stored_.width, block_weights, false, bits};
}

const float* Encoder::importance(const std::vector<float>& columns, const CodecTile& tile) const {
  if (columns.empty() || !type_.is_blocked()) return nullptr;
  const int64_t experts = std::ssize(columns) / row_length_;
  const int64_t expert = tile.first_index / (element_count(stored_.shape) / experts);
  return &columns[expert * row_length_ + tile.first_index % row_length_];
}

EncodeArgs Encoder::args_for(const CodecTile& tile, uint8_t* data, const uint8_t* source) const {
  return {.data = data,
          .row_bytes = type_.bytes(tile.row_stride),
          .delta = nullptr,
          .rows = tile.rows,
          .columns = tile.columns,
          .seed = seed_,
          .first_index = tile.first_index,
          .row_stride = tile.row_stride,
          .importance = importance(relative_importance_, tile),
          .rounding = rounding_,
          .source = source};
}

bool Encoder::encode(const CodecTile& tile, uint8_t* data, const float* weights, float* delta,
                     const uint8_t* source) const {
  // What the encoder is given: the change alone, or the whole value; in the output's own scale.
  const float* input_values = delta;
  std::vector<float> values;
  if (takes_values() || task_.scale_out) {
    values.assign(delta, delta + tile.size());
    if (takes_values()) kernels().add_scaled(values.data(), weights, 1, tile.size());
    for (int64_t row = 0; row < tile.rows && task_.scale_out; ++row) {
      task_.scale_out->divide(tile.elements(row), row_length_, &values[row * tile.columns]);
    }
    input_values = values.data();
  }
  if (codec_ == nullptr) return encode_with_ggml(tile, data, input_values, delta);

  const int64_t row_bytes = type_.bytes(tile.row_stride);
  for (int64_t row = 0; row < tile.rows && requantizes_; ++row)
    std::memset(data + row * row_bytes, 0, type_.bytes(tile.columns));
  const std::vector<float> growth =
      takes_growth_ ? take_growth(tile, type_.block_weights, weights, delta) : std::vector<float>();
  EncodeArgs args = args_for(tile, data, source);
  args.delta = input_values;
  args.growth = takes_growth_ ? growth.data() : nullptr;
  return codec_->encode(args);
}

bool Encoder::grow(const CodecTile& tile, uint8_t* data, const float* weights, float* delta) const {
  if (!takes_growth_) return true;
  const std::vector<float> growth = take_growth(tile, type_.block_weights, weights, delta);
  const std::vector<float> zeros(tile.size());
  EncodeArgs args = args_for(tile, data, nullptr);
  args.delta = zeros.data();
  args.importance = nullptr;
  args.growth = growth.data();
  return codec_->encode(args);
}

bool Encoder::encode_with_ggml(const CodecTile& tile, uint8_t* data, const float* values, const float* delta) const {
  const auto is_unchanged = [&](int64_t first, int64_t count) {
    return !requantizes_ && std::all_of(delta + first, delta + first + count, [](float change) { return change == 0; });
  };
  if (is_unchanged(0, tile.size())) return true;
  std::vector<uint8_t> blocks(type_.bytes(tile.size()));
  if (!quantize(type_, values, blocks.data(), tile.rows, tile.columns, importance(task_.importance, tile)))
    return false;
  const int64_t run = requantizes_ ? tile.columns : type_.block_weights;
  for (int64_t first = 0; first < tile.size(); first += run) {
    if (is_unchanged(first, run)) continue;
    std::memcpy(data + type_.bytes(first / tile.columns * tile.row_stride + first % tile.columns),
                &blocks[type_.bytes(first)], type_.bytes(run));
  }
  return true;
}

}  // namespace lorabake
