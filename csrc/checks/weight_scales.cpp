#include "checks/weight_scales.h"

#include <cmath>
#include <span>

#include "base/limits.h"
#include "formats/json.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

// These follow a layer's name.
constexpr std::string_view kScaleSuffixes[] = {".weight_scale", ".weight_scale_inv", ".scale_weight",
                                               ".weight_s_channel"};
constexpr std::string_view kCompanionSuffixes[] = {".input_scale", ".scale_input", ".input_scale_ub",
                                                   ".activation_scale", ".comfy_quant"};
constexpr std::string_view kInputFactors = ".pre_quant_scale";
// With one of these, a weight is more than its stored value times one scale.
constexpr std::string_view kUnsupportedSuffixes[] = {".weight_scale_2", ".weight_global_scale", ".weight_zero_point",
                                                     kInputFactors,     ".zero_point",          ".svd_up"};

// llama.cpp multiplies a layer's output by `LAYER.scale`, whatever the weight's type. Gemma 4 keeps two parameters of
// its router under such names.
constexpr std::string_view kGemma4 = "gemma4";
constexpr std::string_view kRouter = ".ffn_gate_inp";
constexpr std::string_view kDownExperts = ".ffn_down_exps";
constexpr std::string_view kLlamaCppLayerPrefix = "blk.";

constexpr std::string_view kComfyMarker = "scaled_fp8";
constexpr std::string_view kComfyMetadata = "_quantization_metadata";
constexpr std::string_view kDenoiserPrefix = "model.diffusion_model.";

struct Fp8Type {
  std::string_view name;
  uint8_t largest_code;  // of a finite magnitude
};

constexpr Fp8Type kFp8Types[] = {{"F8_E4M3", 0x7E}, {"F8_E5M2", 0x7B}};

constexpr std::string_view kUseOriginal =
    ". Merge into the BF16 or F16 model that it was made from, or into a GGUF of that model.";

std::string layer_of(const Tensor& weight) {
  const std::string& name = weight.name();
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
}

std::string needs(const Tensor& extra) {
  return text("is quantized in a scheme that needs ", extra.name(), ", which lorabake cannot write");
}

// SDNQ's `LAYER.scale` keeps all the weight's axes, with a length of 1 for those that share a value.
bool is_from_sdnq(const Tensor& weight, const Tensor& scale) {
  const Shape& shape = scale.shape();
  return scale.name().ends_with(".scale") && shape.size() > 1 && shape.size() == weight.shape().size() &&
         std::ranges::count(shape, 1) != 0;
}

// The JSON object in a tensor of bytes. Null if it holds none, or was described without its data.
// Nothing if a host has listed the tensor without its data.
std::optional<Value> read_note(const Tensor& note) {
  if (note.bytes() > limit::kConfigFile.most) return Value();
  std::string content(note.bytes(), '\0');
  try {
    note.read_bytes({0, note.elements()}, reinterpret_cast<uint8_t*>(content.data()));
  } catch (const Error& error) {
    if (error.code() != code::kInvalidArgument) throw;
    return std::nullopt;
  }
  return object_in({std::move(content)});
}

// The config's `weight_block_size`, if blocks of that size, the last ones cut short, give these two counts.
std::optional<std::pair<int64_t, int64_t>> declared_block(const Value& block_size, std::span<const int64_t> sizes,
                                                          std::span<const int64_t> counts) {
  const auto* sides = block_size.as<Value::Array>();
  if (sides == nullptr || sides->size() != 2) return std::nullopt;
  int64_t block[2] = {};
  for (size_t axis = 0; axis < 2; ++axis) {
    const auto* side = (*sides)[axis].as<int64_t>();
    if (side == nullptr || *side < 1) return std::nullopt;
    if (sizes[axis] / *side + int{sizes[axis] % *side != 0} != counts[axis]) return std::nullopt;
    block[axis] = *side;
  }
  return std::pair(block[0], block[1]);
}

}  // namespace

WeightScales::WeightScales(ModelInfo model, TensorLookup find)
    : model_(std::move(model)),
      find_(std::move(find)),
      architecture_(model_.architecture()),
      has_quantization_config_(model_.config.contains("quantization_config")),
      block_size_(model_.config["quantization_config"]["weight_block_size"]) {
  const Value& written = model_.metadata[kComfyMetadata];
  const Value parsed = object_in(written);
  has_unreadable_comfy_metadata_ = written.is_truthy() && parsed.is_null();
  for (const auto& [layer, settings] : parsed["layers"].members()) comfy_layers_.emplace(layer, settings);
}

const Tensor* WeightScales::tensor_for(const Tensor& weight) const {
  const std::string layer = layer_of(weight);
  if (is_fp8(weight)) {
    for (const char* suffix : {"_scale", "_scale_inv"}) {
      if (const Tensor* scale = find_(weight.name() + suffix)) return scale;
    }
  }
  if (layer == weight.name()) return nullptr;
  for (const std::string_view suffix : kScaleSuffixes) {
    if (const Tensor* scale = find_(layer + std::string(suffix))) return scale;
  }
  if (architecture_.starts_with(kGemma4) && layer.ends_with(kRouter)) return nullptr;
  if (is_fp8(weight) || weight.type().name == "NVFP4") return find_(layer + ".scale");
  if (!model_.is_gguf || architecture_.empty()) return nullptr;
  if (architecture_.starts_with(kGemma4) && layer.ends_with(kDownExperts)) {
    // The router's factors, unless the layer's other experts show that it was quantized with scales.
    const std::string block = layer.substr(0, layer.rfind('.'));
    if (find_(block + ".ffn_up_exps.scale") == nullptr && find_(block + ".ffn_gate_up_exps.scale") == nullptr) {
      return nullptr;
    }
  }
  return find_llama_cpp_scale(weight);
}

// `LAYER.scale`, if it has one value for the whole matrix, or one for each row or expert.
const Tensor* WeightScales::find_llama_cpp_scale(const Tensor& weight) const {
  const Tensor* scale = weight.shape().size() > 1 ? find_(layer_of(weight) + ".scale") : nullptr;
  return scale != nullptr && (scale->elements() == 1 || scale->elements() == weight.rows()) ? scale : nullptr;
}

// ComfyUI describes a layer in JSON: in the header, with or without the prefix, or else in `LAYER.comfy_quant`.
ComfyLayer WeightScales::comfy_layer(const Tensor& weight) const {
  if (has_unreadable_comfy_metadata_ && weight.shape().size() > 1) {
    return ComfyProblem{text("may be scaled or rotated, since the ", kComfyMetadata, " in the header cannot be read")};
  }
  const auto in_header = [this](const std::string& name) {
    const auto found = comfy_layers_.find(name);
    return found == comfy_layers_.end() ? Value() : object_in(found->second);
  };
  const std::string layer = layer_of(weight);
  Value settings = in_header(layer);
  if (!settings.is_truthy() && layer.starts_with(kDenoiserPrefix))
    settings = in_header(layer.substr(kDenoiserPrefix.size()));
  if (!settings.is_truthy()) {
    const Tensor* note = find_(layer + ".comfy_quant");
    if (note == nullptr) return {};
    std::optional<Value> noted = read_note(*note);
    if (!noted) return ComfyProblem{cat("is described by ", note->name(), ", whose data was not given"), true};
    settings = std::move(*noted);
  }
  ComfyLayer found = read_comfy_layer(stored_tensor(weight), settings, find_);
  // AWQ's factors scale the layer's inputs, and are partly folded into other layers.
  const Tensor* factors = find_(layer + std::string(kInputFactors));
  if (factors != nullptr && std::holds_alternative<QuantizedLayer>(found)) return ComfyProblem{needs(*factors)};
  return found;
}

std::optional<QuantizedLayer> WeightScales::layer(const Tensor& weight) const {
  ComfyLayer found = comfy_layer(weight);
  const auto* problem = std::get_if<ComfyProblem>(&found);
  if (problem != nullptr && !problem->lacks_data) throw refusal_for(weight, problem->text);
  auto* known = std::get_if<QuantizedLayer>(&found);
  return known != nullptr ? std::optional(std::move(*known)) : std::nullopt;
}

Error WeightScales::refusal_for(const Tensor& weight, const std::string& problem) const {
  return Error(code::kUnsupported, weight.name(), " of ", model_.label, " ", problem, kUseOriginal);
}

// What follows the weight's name in its refusal; empty if there is none.
std::string WeightScales::problem(const Tensor& weight) const {
  const ComfyLayer comfy = comfy_layer(weight);
  if (const auto* found = std::get_if<ComfyProblem>(&comfy)) return found->text;
  if (std::holds_alternative<QuantizedLayer>(comfy)) return {};
  const std::string layer = layer_of(weight);
  for (const std::string_view suffix : kUnsupportedSuffixes) {
    if (const Tensor* extra = find_(layer + std::string(suffix))) return needs(*extra);
  }
  const Tensor* scale = tensor_for(weight);
  for (const Tensor* tensor : {&weight, scale}) {
    if (tensor == nullptr || tensor->type().decodable) continue;
    return text("is quantized with ", tensor->type().name, " values, which lorabake cannot write");
  }
  if (scale != nullptr && !model_.is_gguf && block_size_.is_null() && is_from_sdnq(weight, *scale)) {
    return "is quantized with SDNQ, whose tensors do not show whether it rotated or transposed them";
  }
  if (scale != nullptr || !is_fp8(weight)) return {};
  if (const Tensor* extra = find_(layer + ".scales")) return needs(*extra);
  return has_quantization_config_ ? "is fp8 with a scale, as config.json says, that lorabake cannot find" : "";
}

std::optional<Error> WeightScales::refusal(const Tensor& weight) const {
  if (const std::string found = problem(weight); !found.empty()) return refusal_for(weight, found);
  const bool may_be_llama_cpp = model_.metadata.is_null() || weight.name().starts_with(kLlamaCppLayerPrefix);
  if (!architecture_.empty() || !may_be_llama_cpp || tensor_for(weight) != nullptr) return std::nullopt;
  const Tensor* scale = find_llama_cpp_scale(weight);
  if (scale == nullptr) return std::nullopt;
  return Error(code::kUnsupported, weight.name(), " of ", model_.label, " may be stored divided by ", scale->name(),
               ", and only the model's architecture tells.")
      .with(remedy::kGiveMetadata);
}

std::optional<WeightScale> WeightScales::read(const Tensor& weight) const {
  if (layer_behind(weight) != nullptr) return std::nullopt;
  if (const std::optional<Error> error = refusal(weight)) throw Error(*error);
  if (layer(weight)) throw Error(code::kInvalidArgument, weight.name(), " holds codes, and not weights");
  const Tensor* scale = tensor_for(weight);
  if (scale == nullptr) return std::nullopt;
  std::vector<float> values = read_values(*scale);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw Error(code::kNotFinite, scale->name(), " of ", model_.label, " holds NaN or infinity.");
  }
  const auto [rows, columns] = block_shape(weight, *scale);
  return WeightScale{*scale, std::move(values), rows, columns};
}

// The rows and columns of the weight that share one value of the scale.
std::pair<int64_t, int64_t> WeightScales::block_shape(const Tensor& weight, const Tensor& scale) const {
  const Shape& shape = weight.shape();
  const int64_t columns = shape.empty() ? 1 : shape.back();
  const int64_t rows = shape.empty() ? 1 : element_count({shape.begin(), shape.end() - 1});
  const int64_t count = scale.elements();
  if (count == 1) return {std::max<int64_t>(rows, 1), std::max<int64_t>(columns, 1)};

  Shape grid = scale.shape();
  if (shape.size() == 2 && grid.size() == 3 && grid.back() == 1) grid.pop_back();  // musubi's [rows, blocks, 1]
  if (count != 0 && shape.size() > 1) {
    if (grid.size() == shape.size() && std::equal(grid.begin(), grid.end() - 2, shape.begin())) {
      const auto sizes = std::span(shape).last(2);
      const auto counts = std::span(grid).last(2);
      const auto declared = declared_block(block_size_, sizes, counts);
      // In a stack of experts, a block that is cut short would run on into the next expert's rows.
      if (declared && (grid.size() == 2 || sizes[0] % declared->first == 0)) return *declared;
      if (sizes[0] % counts[0] == 0 && sizes[1] % counts[1] == 0) return {sizes[0] / counts[0], sizes[1] / counts[1]};
    }
    // One for each row, or for each expert.
    if (grid.front() == shape.front() && (count == grid.front() || count == rows)) return {rows / count, columns};
  }
  throw Error(code::kUnsupported, model_.label, ": ", scale.name(), " has the shape ", shape_text(scale.shape()),
              ", and its weight ", shape_text(shape), ": no known scaling", kUseOriginal);
}

std::set<std::string> WeightScales::companions(const TensorList& tensors) const {
  std::set<std::string> names;
  for (const Tensor* tensor : tensors) {
    if (tensor->name().ends_with(kComfyMarker)) names.insert(tensor->name());
    const Tensor* scale = tensor_for(*tensor);
    if (scale == nullptr) continue;
    names.insert(scale->name());
    const ComfyLayer comfy = comfy_layer(*tensor);
    if (const auto* known = std::get_if<QuantizedLayer>(&comfy)) {
      const LayerFormat& format = *known->format;
      for (const std::string_view suffix : {format.scale_suffix, format.block_scale_suffix, format.codebook_suffix}) {
        const Tensor* part = suffix.empty() ? nullptr : find_(tensor->name() + std::string(suffix));
        if (part != nullptr) names.insert(part->name());
      }
    }
    for (const std::string_view suffix : kCompanionSuffixes) {
      if (const Tensor* companion = find_(layer_of(*tensor) + std::string(suffix))) names.insert(companion->name());
    }
  }
  return names;
}

bool is_fp8(const Tensor& tensor) { return std::ranges::count(kFp8Types, tensor.type().name, &Fp8Type::name) != 0; }

void check_fp8_is_unscaled(const Tensor& weight) {
  constexpr int64_t kChunk = 1 << 18;
  const auto* type = std::ranges::find(kFp8Types, weight.type().name, &Fp8Type::name);
  if (type == std::end(kFp8Types)) return;
  std::vector<uint8_t> codes;
  for (int64_t begin = 0; begin < weight.elements(); begin += kChunk) {
    const Range chunk = Range{begin, begin + kChunk}.intersect({0, weight.elements()});
    codes.resize(chunk.size());
    weight.read_bytes(chunk, codes.data());
    // A scale is chosen to reach the two largest magnitudes; real weights stay far below. No early exit: it vectorizes.
    uint8_t least_distance = UINT8_MAX;
    for (const uint8_t stored : codes) {
      least_distance = std::min(least_distance, static_cast<uint8_t>(type->largest_code - (stored & 0x7FU)));
    }
    if (least_distance > 1) continue;
    throw Error(code::kUnsupported, weight.name(), " reaches the top of ", type->name,
                "'s range, as scaled weights do, and has no scale.")
        .with(remedy::kGiveScale, weight.name() + "_scale");
  }
}

}  // namespace lorabake
