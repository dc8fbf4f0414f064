#include "checks/base_model.h"

#include "adapter/keys.h"
#include "base/limits.h"
#include "base/text.h"

namespace lorabake {
namespace {

constexpr std::string_view kFactorPrefixes[] = {"lora_down", "lora_up", "hada_", "lokr_", "oft_"};
constexpr std::string_view kRotationKeyPrefix = "prism.hadamard.";

struct PackedFormat {
  std::string_view suffix;  // of a tensor name that gives the quantizer away
  std::string_view name;
  bool spares_other_layers = true;
};

// The more specific first. AWQ folds its scales into the preceding layer, whether or not that one is quantized.
constexpr PackedFormat kPackedFormats[] = {{".g_idx", "GPTQ"},
                                           {".wscales", "SVDQuant (Nunchaku)"},
                                           {".qweight", "GPTQ or AWQ", false},
                                           {".absmax", "bitsandbytes"},
                                           {".SCB", "bitsandbytes"},
                                           {".weight_packed", "compressed-tensors' packed format"},
                                           {".trellis", "EXL3"},
                                           {".W_q", "HQQ"}};
constexpr PackedFormat kMlxFormat = {".scales", "MLX"};

// Values of `quant_method` that store each weight as a float, or leave some layers so. WeightScales checks their
// tensors.
constexpr std::string_view kPlainMethods[] = {"fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4"};
constexpr std::string_view kAcronymMethods[] = {"GPTQ", "AWQ", "HQQ", "AQLM", "EXL2", "EXL3"};

bool is_rotated(const ModelInfo& model) {
  if (model.config["quantization_config"]["transform_config"].is_truthy()) return true;
  return std::ranges::any_of(model.metadata.members(),
                             [](const Member& entry) { return entry.key.starts_with(kRotationKeyPrefix); });
}

// The config's quantizer as people write it; empty if it names none, or a plain one.
std::string foreign_method(const Value& config) {
  const Value& declared = config["quantization_config"]["quant_method"];
  if (!declared.is_truthy()) return {};
  if (declared.as<std::string>() == nullptr) return "an unknown method";
  std::string method = lower_case(declared.as<std::string>()->substr(0, limit::kName.most));
  if (std::ranges::count(kPlainMethods, method) != 0) return {};
  for (const std::string_view acronym : kAcronymMethods) {
    if (lower_case(acronym) == method) return std::string(acronym);
  }
  return method;
}

const PackedFormat* find_packed_format(const TensorList& tensors) {
  const auto has_suffix = [&](std::string_view suffix) {
    return std::ranges::any_of(tensors, [&](const Tensor* tensor) { return tensor->name().ends_with(suffix); });
  };
  const auto is_u32 = [](const Tensor* tensor) { return tensor->type().name == "U32"; };
  if (has_suffix(kMlxFormat.suffix) && !has_suffix(".qweight") && std::ranges::any_of(tensors, is_u32)) {
    return &kMlxFormat;
  }
  for (const PackedFormat& format : kPackedFormats) {
    if (has_suffix(format.suffix)) return &format;
  }
  return nullptr;
}

}  // namespace

std::string ModelInfo::architecture() const {
  const auto* name = metadata["general.architecture"].as<std::string>();
  return name != nullptr ? *name : "";
}

bool are_adapter_keys(const std::vector<std::string_view>& names) {
  constexpr size_t kSampleSize = 64;
  size_t sampled = 0;
  size_t factors = 0;
  for (size_t index = 0; index < names.size(); index += std::max<size_t>(1, names.size() / kSampleSize), ++sampled) {
    const auto [module, suffix] = parse_key(names[index]);
    for (const std::string_view prefix : kFactorPrefixes) factors += suffix.starts_with(prefix) ? 1 : 0;
  }
  return 3 * factors > sampled;
}

Error adapter_given_as_model(const std::string& label) {
  return Error(code::kInvalidFile, label, " is an adapter, not a model").with(remedy::kSwapInputs);
}

void check_is_model(const ModelInfo& model, const TensorList& tensors) {
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const Tensor* tensor : tensors) names.emplace_back(tensor->name());
  const auto* kind = model.metadata["general.type"].as<std::string>();
  if ((kind != nullptr && *kind == "adapter") || are_adapter_keys(names)) throw adapter_given_as_model(model.label);
}

std::optional<ForeignScheme> find_foreign_scheme(const ModelInfo& model, const TensorList& tensors) {
  const auto refusal = [&](const auto&... scheme) {
    return Error(code::kUnsupported, model.label, " holds ", scheme...,
                 ", to which a change cannot be added. Merge into",
                 " the BF16 or F16 model that it was made from and quantize the result again, or into an ordinary GGUF",
                 " of that model.");
  };
  if (is_rotated(model)) return ForeignScheme{refusal("rotated weights (a Hadamard transform)")};
  const std::string method = foreign_method(model.config);
  const PackedFormat* packed = model.is_gguf ? nullptr : find_packed_format(tensors);
  const bool spares_other_layers = packed != nullptr && packed->spares_other_layers;
  if (!method.empty()) return ForeignScheme{refusal("weights quantized with ", method), spares_other_layers};
  if (packed != nullptr) return ForeignScheme{refusal("weights quantized with ", packed->name), spares_other_layers};
  return std::nullopt;
}

}  // namespace lorabake
