#include "models/view.h"

#include "base/pattern.h"
#include "formats/json_text.h"

namespace lorabake {
namespace {

bool has_name_like(const ModelView& view, std::string_view expression) {
  const Pattern& start = pattern(expression);
  return view.tensors.any_name([&](const std::string& name) { return bool(start.match(name)); });
}

std::optional<Shape> as_shape_of(const Value& recorded, const Tensor& tensor) {
  Shape shape;
  double elements = 1;
  for (const Value& size : recorded.items()) {
    if (size.as<int64_t>() == nullptr || *size.as<int64_t>() < 1) return std::nullopt;
    elements *= static_cast<double>(shape.emplace_back(*size.as<int64_t>()));
  }
  const bool fits = recorded.as<Value::Array>() != nullptr && elements == static_cast<double>(tensor.elements());
  return fits ? std::optional(shape) : std::nullopt;
}

}  // namespace

ModelKind ModelView::kind() const {
  // Only llama.cpp's converter writes these names.
  if (format != ModelFormat::kSafetensors && has_name_like(*this, R"(((enc|dec|v|a)\.[\w.]*)?blk\.\d|token_embd\.)")) {
    return ModelKind::kLlamaCpp;
  }
  if (is_gguf()) {
    // Trainers use these too, as Meta does `output.weight`, so they count only beside an architecture.
    const bool is_its = !gguf_architecture().empty() && has_name_like(*this, R"(output\.weight$|(v|a|mm|resampler)\.)");
    return is_its ? ModelKind::kLlamaCpp : ModelKind::kOther;
  }
  if (!is_among(role, {role::kMain, role::kMmproj})) return ModelKind::kOther;
  const bool has_its_config =
      !config.contains("_class_name") &&
      (config.contains("architectures") || config.contains("architecture") || config.contains("model_type"));
  constexpr auto kNames = R"((\w+\.){0,2}(embed_tokens|lm_head|wte|word_embeddings)\.|model\.layers\.\d|h\.\d)";
  return has_its_config || has_name_like(*this, kNames) ? ModelKind::kTransformers : ModelKind::kOther;
}

std::string ModelView::gguf_architecture() const { return is_gguf() ? metadata[kArchitectureKey].text() : ""; }

std::string ModelView::llama_cpp_architecture() const {
  return is_gguf() && kind() == ModelKind::kLlamaCpp ? gguf_architecture() : "";
}

Value ModelView::text_config() const {
  for (const char* key : kTextConfigs) {
    if (!config[key].is_object()) continue;
    Value::Object fields = config[key].members();
    if (!config[key].contains("model_type")) fields.push_back({"model_type", config["model_type"]});
    return {std::move(fields)};
  }
  return config;
}

Shapes ModelView::original_shapes() const {
  constexpr std::string_view kPrefix = "comfy.gguf.orig_shape.";
  Shapes shapes;
  for (const auto& [name, tensor] : tensors) shapes.add(name, tensor.shape());
  for (const auto& [key, recorded] : metadata.members()) {
    const Tensor* tensor = key.starts_with(kPrefix) ? tensors.find(key.substr(kPrefix.size())) : nullptr;
    if (tensor == nullptr || recorded.is_null()) continue;
    const std::optional<Shape> shape = as_shape_of(recorded, *tensor);
    if (!shape) {
      throw Error(code::kInvalidFile,
                  cat(label, ": ", key, " is ", quoted(recorded), ", which is no shape for a tensor stored as ",
                      shape_text(tensor->shape()), ". Convert or download the model again."));
    }
    shapes.set(tensor->name(), *shape);
  }
  return shapes;
}

TensorList ModelView::tensor_list() const {
  TensorList list;
  for (const auto& [name, tensor] : tensors) list.push_back(&tensor);
  return list;
}

WeightScales ModelView::scales() const {
  return {info(), [this](const std::string& name) { return tensors.find(name); }};
}

QuantizedLayers quantized_layers(const ModelView& view) {
  QuantizedLayers layers;
  const auto is_settings = [](const std::string& name) { return name.ends_with(".comfy_quant"); };
  if (!view.metadata.contains("_quantization_metadata") && !view.tensors.any_name(is_settings)) return layers;
  const WeightScales scales = view.scales();
  for (const auto& [name, tensor] : view.tensors) {
    if (!name.ends_with(".weight")) continue;
    try {
      if (auto layer = scales.layer(tensor)) layers.dequantized.push_back(dequantized(std::move(*layer)));
    } catch (const Error& refusal) {
      layers.unreadable.emplace_back(name, refusal);
    }
  }
  return layers;
}

}  // namespace lorabake
