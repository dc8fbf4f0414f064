// Weights that are stored divided by a scale, which lies in a tensor beside them, and the schemes that are refused.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checks/base_model.h"
#include "checks/comfy_layers.h"

namespace lorabake {

// real = stored * values[row / block_rows, column / block_columns], where a row is the weight's last axis.
struct WeightScale {
  Tensor tensor;
  std::vector<float> values;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
};

// The scales of one model.
class WeightScales {
 public:
  WeightScales(ModelInfo model, TensorLookup find);

  // The weight with its other tensors, if it is one of ComfyUI's quantized layers. Throws the `refusal` of any other
  // that ComfyUI's settings speak of, plain fp8 aside.
  std::optional<QuantizedLayer> layer(const Tensor& weight) const;
  // The tensor that scales this weight, or null. Reads no data.
  const Tensor* tensor_for(const Tensor& weight) const;
  // The refusal, as `unsupported`, of a weight that is not plain, a product of values and scales, or a `layer`.
  std::optional<Error> refusal(const Tensor& weight) const;
  // A weight's scale, if it has one. Throws its `refusal`, and also for a scale of no known shape, or with a NaN.
  // A layer is given `dequantized`, and then has none.
  std::optional<WeightScale> read(const Tensor& weight) const;
  // The names of those tensors that only serve the scaling.
  std::set<std::string> companions(const TensorList& tensors) const;

 private:
  const Tensor* find_llama_cpp_scale(const Tensor& weight) const;
  ComfyLayer comfy_layer(const Tensor& weight) const;
  Error refusal_for(const Tensor& weight, const std::string& problem) const;
  std::string problem(const Tensor& weight) const;
  std::pair<int64_t, int64_t> block_shape(const Tensor& weight, const Tensor& scale) const;

  ModelInfo model_;
  TensorLookup find_;
  std::string architecture_;
  bool has_quantization_config_;
  Value block_size_;                           // the config's `weight_block_size`
  std::map<std::string, Value> comfy_layers_;  // ComfyUI's settings in the header, by layer
  bool has_unreadable_comfy_metadata_ = false;
};

bool is_fp8(const Tensor& tensor);

// Throws `unsupported` if an fp8 weight without a scale reaches the top of its type's range. For weights that a caller
// hands over, who may have left the scale out, as PyTorch's `named_parameters()` does with buffers.
void check_fp8_is_unscaled(const Tensor& weight);

}  // namespace lorabake
