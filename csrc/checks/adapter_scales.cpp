#include "checks/adapter_scales.h"

#include <cmath>
#include <iomanip>

#include "adapter/keys.h"
#include "base/limits.h"
#include "base/text.h"
#include "formats/json.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

struct RankedFactor {
  std::string_view suffix;  // of a factor whose first axis is the rank
  std::string_view algorithm;
};

constexpr RankedFactor kRankedFactors[] = {{"lora_down.weight", "LORA"},
                                           {"lora_embedding_A", "LORA"},
                                           {"hada_w1_b", "LOHA"},
                                           {"lokr_w2_b", "LOKR"},
                                           {"lokr_w1_b", "LOKR"}};

// How the names of VoxCPM's modules begin. Like PEFT, it keeps the scale in a config.
constexpr std::string_view kVoxCpmPrefixes[] = {"base_lm.",          "residual_lm.",   "feat_decoder.estimator.",
                                                "enc_to_lm_proj",    "lm_to_dit_proj", "res_to_dit_proj",
                                                "fusion_concat_proj"};

// In the header of an adapter that lorabake converted.
constexpr std::string_view kVersionKey = "lorabake.adapter_version";
constexpr std::string_view kVersion = "1";

using Modules = std::vector<const ModuleKeys*>;

std::string four_digits(double number) { return text(std::setprecision(4), number); }

// A number that a trainer recorded in the header, as a rule as text; 0 if there is none.
double recorded_number(const Value& metadata, std::string_view key) {
  const double number = value_in(metadata[key]).number().value_or(0);
  return std::isfinite(number) ? number : 0;
}

Error missing_config(const std::string& label, std::string_view trainer, std::string config_name) {
  return Error(code::kInvalidConfig, label, " has ", trainer, "'s keys, whose scale is in a config that is missing.")
      .with(remedy::kGiveConfig, std::move(config_name));
}

Error missing_peft_config(const std::string& label, const ModuleKeys& module) {
  const std::optional<int64_t> known_rank = module.rank();
  const std::string rank = known_rank.value_or(0) != 0 ? text(known_rank.value_or(0)) : "RANK";
  const std::string_view algorithm = module.scaled_algorithm();
  const char* alpha_field = algorithm == "LORA" ? "lora_alpha" : "alpha";
  return missing_config(label, "PEFT", "adapter_config.json")
      .with(remedy::kWriteConfig,
            text(R"({"peft_type": ")", algorithm, R"(", "r": )", rank, R"(, ")", alpha_field, R"(": )", rank, "}"));
}

// Throws if the unscaled modules need a config. Warns if they may.
std::optional<Warning> check_needs_no_config(const Modules& unscaled, const AdapterContext& context) {
  const auto find_prefix = [&](std::string_view prefix) {
    const auto found = std::ranges::find_if(unscaled, [&](const auto* each) { return each->name.starts_with(prefix); });
    return found == unscaled.end() ? nullptr : *found;
  };
  const ModuleKeys* from_peft = find_prefix(kPeftPrefix);
  if (from_peft != nullptr && (!context.nearby_config.empty() || !context.is_published_alone)) {
    throw missing_peft_config(context.label, *from_peft);
  }
  for (const std::string_view prefix : kVoxCpmPrefixes) {
    if (find_prefix(prefix) != nullptr) throw missing_config(context.label, "VoxCPM", "lora_config.json");
  }
  if (from_peft != nullptr) {
    return Warning(context.label, " has PEFT's keys and no alpha, so it is merged at scale 1, as image and video",
                   " programs load it. If it was trained with an alpha other than its rank, multiply the strength by",
                   " alpha / rank.");
  }
  if (unscaled.empty() || context.nearby_config.empty()) return std::nullopt;
  return Warning(context.label, " is merged at scale 1, without ", context.nearby_config, ", which may belong to other",
                 " weights in that folder. If it is this adapter's, put the two in a folder of their own.");
}

// The header's config names prefixes that these modules lack, as after a renaming.
std::optional<Warning> renamed_keys_warning(const Modules& unscaled, const AdapterContext& context) {
  if (unscaled.empty() || context.configured_prefixes.empty()) return std::nullopt;
  std::string prefixes;
  for (const std::string& prefix : context.configured_prefixes) prefixes += (prefixes.empty() ? "" : " or ") + prefix;
  return Warning(context.label, ": the header's alpha is for keys that start with ", prefixes, ", so ", unscaled.size(),
                 " modules, such as ", unscaled.front()->name, ", are merged at scale 1. If their factors were not",
                 " scaled when they were renamed, multiply the strength by alpha / rank.");
}

// The header records an alpha. It is never applied, since it outlives a conversion that folds alpha into the factors.
std::optional<Warning> recorded_alpha_warning(const Modules& unscaled, const AdapterContext& context) {
  if (!context.configured_prefixes.empty()) return std::nullopt;
  for (const char* key : {"ss_network_alpha", "lora_alpha"}) {
    const double alpha = recorded_number(context.metadata, key);
    for (const ModuleKeys* module : unscaled) {
      const int64_t rank = module->rank().value_or(0);
      if (alpha == 0 || rank == 0 || alpha == static_cast<double>(rank)) continue;
      return Warning(context.label, " has no alpha tensors and is merged at scale 1, but its header records ", key, " ",
                     alpha, " for rank ", rank, ". If no conversion has folded that into the factors, multiply the",
                     " strength by ", four_digits(alpha / static_cast<double>(rank)), ".");
    }
  }
  return std::nullopt;
}

// With both factors whole, LyCORIS trains a LoKr at scale 1, and OneTrainer at alpha / dim.
std::optional<Warning> whole_lokr_warning(const Modules& unconfigured, const AdapterContext& context) {
  constexpr double kTolerance = 0.01;
  const double dimension = recorded_number(context.metadata, "ss_network_dim");
  for (const ModuleKeys* module : unconfigured) {
    if (dimension == 0 || !module->is_whole_lokr() || module->has("scale") || !module->has("alpha")) continue;
    const Tensor& stored = *module->parts.at("alpha");
    const double alpha = stored.elements() == 1 ? read_values(stored).front() : 0;
    if (alpha == 0 || std::abs(alpha - dimension) <= kTolerance * std::max(std::abs(alpha), std::abs(dimension))) {
      continue;
    }
    return Warning(context.label, " is a LoKr with both factors whole, which is merged at scale 1, as LyCORIS trains",
                   " it. Some trainers use alpha / dim instead, here ", alpha, "/", dimension,
                   ", and the file does not",
                   " say which applies. If the result is far too strong or weak, use strength ",
                   four_digits(alpha / dimension), ".");
  }
  return std::nullopt;
}

// kohya joins the parts' factors into one pair of three or four times the rank, and leaves alpha as it was.
std::optional<Warning> split_qkv_warning(const AdapterContext& context) {
  const Value arguments = object_in(context.metadata["ss_network_args"]);
  const auto* written = arguments["split_qkv"].as<std::string>();
  if (written != nullptr ? lower_case(*written) != "true" : !arguments["split_qkv"].is_truthy()) return std::nullopt;
  return Warning(context.label, " was trained with split_qkv. As in other loaders, its fused layers get a third or a",
                 " quarter of the trained scale.")
      .with(remedy::kRestoreQkvScale);
}

}  // namespace

std::string_view ModuleKeys::scaled_algorithm() const {
  for (const auto& [suffix, algorithm] : kRankedFactors) {
    if (has(suffix)) return algorithm;
  }
  return is_whole_lokr() ? "LOKR" : "";
}

std::optional<int64_t> ModuleKeys::rank() const {
  for (const RankedFactor& factor : kRankedFactors) {
    const auto found = parts.find(factor.suffix);
    if (found != parts.end() && !found->second->shape().empty()) return found->second->rows();
  }
  return std::nullopt;
}

std::vector<ModuleKeys> keys_by_module(const std::vector<Tensor>& tensors) {
  std::vector<ModuleKeys> modules;
  std::map<std::string, size_t> indices;
  for (const Tensor& tensor : tensors) {
    const auto [module, suffix] = parse_key(tensor.name());
    const auto [entry, is_new] = indices.emplace(module, modules.size());
    if (is_new) modules.push_back({module, {}});
    modules[entry->second].parts.emplace(suffix, &tensor);
  }
  return modules;
}

void check_adapter_header(const std::string& label, size_t tensor_count, const Value& metadata) {
  if (tensor_count == 0) {
    throw Error(code::kInvalidFile, label, " holds no tensors. A sharded training run saves such a file unless it",
                " gathers the weights first: save the adapter again, or use one of the run's checkpoints.");
  }
  const auto* version = metadata[kVersionKey].as<std::string>();
  if (metadata[kVersionKey].is_null() || (version != nullptr && *version == kVersion)) return;
  throw Error(code::kUnsupported, label, " was converted by a later lorabake, to version \"",
              version != nullptr ? version->substr(0, limit::kName.most) : "?",
              "\" of its format. Upgrade lorabake, or merge the original adapter.");
}

void check_adapter_keys(const std::string& label, const std::vector<Tensor>& tensors) {
  const auto is_mlx_factor = [](const Tensor& tensor) {
    return tensor.name().ends_with(".lora_a") || tensor.name().ends_with(".lora_b");
  };
  if (std::ranges::any_of(tensors, is_mlx_factor)) throw missing_config(label, "MLX", "adapter_config.json");
  // Whole models have parameters named "alpha" and "scale" too.
  const auto is_plain_weight = [](const Tensor& tensor) {
    const auto [module, suffix] = parse_key(tensor.name());
    return suffix.empty() || suffix == "alpha" || suffix == "scale";
  };
  if (tensors.empty() || !std::ranges::all_of(tensors, is_plain_weight)) return;
  throw Error(code::kInvalidFile, label, " is not an adapter: it holds plain weights, such as ", tensors.front().name(),
              ", as a whole model or an embedding does.")
      .with(remedy::kSwapInputs);
}

std::vector<Warning> check_adapter_scales(const AdapterData& adapter, const AdapterContext& context) {
  const std::vector<ModuleKeys> modules = keys_by_module(adapter.tensors);
  Modules unconfigured;
  Modules unscaled;
  for (const ModuleKeys& module : modules) {
    if (adapter.scalings.contains(module.name)) continue;
    unconfigured.push_back(&module);
    if (module.lacks_scale()) unscaled.push_back(&module);
  }
  std::vector<Warning> warnings;
  for (const std::optional<Warning>& warning :
       {check_needs_no_config(unscaled, context), renamed_keys_warning(unscaled, context),
        recorded_alpha_warning(unscaled, context), whole_lokr_warning(unconfigured, context),
        split_qkv_warning(context)}) {
    if (warning) warnings.push_back(*warning);
  }
  return warnings;
}

}  // namespace lorabake
