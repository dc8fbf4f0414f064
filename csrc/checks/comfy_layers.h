// ComfyUI's description of a quantized layer, checked against the tensors that it speaks of.
#pragma once

#include <functional>
#include <string>
#include <variant>

#include "formats/value.h"
#include "quant/quantized_layer.h"

namespace lorabake {

// Gives the model's tensor of this name, or null.
using TensorLookup = std::function<const Tensor*(const std::string& name)>;

// The problem follows the weight's name in a refusal.
struct ComfyProblem {
  std::string text;
  bool lacks_data = false;  // which only the C API can say how to give
};

// Nothing stands for plain fp8, which is a float type with a scale.
using ComfyLayer = std::variant<std::monostate, QuantizedLayer, ComfyProblem>;

// `settings` is the layer's JSON. Reads no data but a codebook's.
ComfyLayer read_comfy_layer(const Tensor& weight, const Value& settings, const TensorLookup& find);

}  // namespace lorabake
