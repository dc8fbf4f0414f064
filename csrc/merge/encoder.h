// The second stage: rounds a tile's change into the output, once.
#pragma once

#include "merge/task.h"
#include "merge/tensor_delta.h"
#include "merge/tiling.h"

namespace lorabake {

// A hash of the patches, and of some of the weights that they land on. Merging the same adapter a second time then gets
// other random numbers, instead of flipping the same quants again.
uint64_t seed_of(const TensorDelta& delta);

// Whether the task writes a quantized layer's codes, and not its values in some type.
bool keeps_layer_format(const Task& task, const ModelTensor& stored);
// The type that the task writes, or that it compares with.
const Type& output_type(const Task& task, const ModelTensor& stored);
// Whether the output is made from values, rather than by changing the input's bytes.
bool requantizes(const Task& task, const ModelTensor& stored);
// Throws if the task cannot be done, from types and shapes alone.
void check_encodable(const Task& task, const ModelTensor& stored, Rounding rounding);

// Why these rows could not be encoded: the model holds NaN or infinity there, or else the result overflows the type.
Error encode_error(const Weights& weights, Range rows, const Type& type);

// Rounds one tensor's tiles. Making one chooses the rounding; it is then shared by all threads.
class Encoder {
 public:
  Encoder(const Task& task, const TensorDelta& delta, Rounding rounding);

  Tiling tiling() const;
  const Type& type() const { return type_; }
  Rounding rounding() const { return rounding_; }
  uint64_t seed() const { return seed_; }
  bool takes_values() const { return requantizes_ || codec_ == nullptr; }
  bool reads_weights() const { return takes_values() || takes_growth_; }
  // Whether the change may be computed in integers. Their error is far below the noise of blocks, but floats and ggml's
  // quantization are promised to the bit.
  bool allows_integers() const { return type_.is_blocked() && rounding_ != Rounding::kNearest; }
  // Rounds `delta` into `data`, which holds the tile's old blocks unless the task requantizes. False if a result does
  // not fit the type. Unless the change is low-rank, `delta` may be overwritten.
  // Unless the encoder `takes_values`, the old blocks may lie at `source` instead.
  [[nodiscard]] bool encode(const CodecTile& tile, uint8_t* data, const float* weights, float* delta,
                            const uint8_t* source = nullptr) const;
  // For giving the codec a change in another form: its arguments but for the change.
  EncodeArgs args_for(const CodecTile& tile, uint8_t* data, const uint8_t* source) const;
  const Codec& codec() const { return *codec_; }
  bool takes_products() const { return !takes_values() && codec_->takes_products && !task_.scale_out; }
  bool takes_growth() const { return takes_growth_; }
  // Only the part of `delta` that the blocks' scales take beforehand, if there is one. The rest stays in `delta`.
  [[nodiscard]] bool grow(const CodecTile& tile, uint8_t* data, const float* weights, float* delta) const;

 private:
  Rounding choose_rounding(const TensorDelta& delta, Rounding asked) const;
  double kept_by_nearest(const RowSample& sample) const;
  bool encode_with_ggml(const CodecTile& tile, uint8_t* data, const float* values, const float* delta) const;
  const float* importance(const std::vector<float>& columns, const CodecTile& tile) const;

  const Task& task_;
  const ModelTensor& stored_;
  const Type& type_;
  int64_t row_length_;
  bool needs_whole_rows_;
  bool requantizes_;
  Rounding rounding_;
  const Codec* codec_;  // null: ggml's quantizer
  bool takes_growth_;
  uint64_t seed_;
  std::vector<float> relative_importance_;
};

}  // namespace lorabake
