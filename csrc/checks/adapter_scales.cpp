#include "checks/adapter_scales.h"

#include <cmath>
#include <iomanip>

#include "adapter/keys.h"
#include "base/limits.h"
#include "formats/json.h"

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

// What trainers and converters call an adapter's alpha, rank and scale in a header.
constexpr std::string_view kAlphaEntries[] = {"ss_network_alpha", "adapter.lora.alpha", "lora_alpha",
                                              "network_alpha",    "linear_alpha",       "alpha"};
constexpr std::string_view kRankEntries[] = {"ss_network_dim", "network_dim", "linear_dim", "lora_rank", "rank", "r"};
constexpr std::string_view kScaleEntries[] = {"lora_scale", "scaling", "scale"};

// In the header of an adapter that lorabake converted.
constexpr std::string_view kVersionKey = "lorabake.adapter_version";
constexpr std::string_view kVersion = "1";

using Modules = std::vector<const ModuleKeys*>;

Error missing_config(const std::string& label, std::string_view trainer, std::string config_name) {
  return Error(code::kInvalidConfig, label, " has ", trainer, "'s keys, whose scale is in a config that is missing.")
      .with(remedy::kGiveConfig, std::move(config_name));
}

// The error, with a config for scale 1 that a user can start from.
Error with_example_config(const Error& error, const ModuleKeys& module) {
  const std::optional<int64_t> known_rank = module.rank();
  const std::string rank = known_rank.value_or(0) != 0 ? text(known_rank.value_or(0)) : "RANK";
  const std::string_view algorithm = module.scaled_algorithm();
  const char* alpha_field = algorithm == "LORA" ? "lora_alpha" : "alpha";
  return error.with(remedy::kWriteConfig, text(R"({"peft_type": ")", algorithm, R"(", "r": )", rank, R"(, ")",
                                               alpha_field, R"(": )", rank, "}"));
}

// The refusal of an adapter that has two readings, between which a config would decide.
template <class... Parts>
Error undecided(const ModuleKeys& module, const Parts&... why) {
  const Error error(code::kInvalidConfig, why..., ". The lora_alpha of a config decides.");
  return with_example_config(error.with(remedy::kGiveConfig, "adapter_config.json"), module);
}

// How to give the unscaled modules an alpha: by the strength, if that reaches nothing else and is linear in it.
std::string rescaling_advice(const std::vector<ModuleKeys>& modules, const Modules& unscaled,
                             const std::string& factor) {
  const auto is_like_first = [&](const ModuleKeys& module) { return module.rank() == unscaled.front()->rank(); };
  const bool is_uniform = modules.size() == unscaled.size() && std::ranges::all_of(modules, is_like_first);
  if (is_uniform && std::ranges::all_of(modules, &ModuleKeys::is_linear_in_scale)) {
    return text("multiply the strength by ", factor, ".");
  }
  return "give each of those modules an alpha tensor, since no one strength has that effect here.";
}

// Throws if the unscaled modules need a config. Warns if they may.
std::optional<Warning> check_needs_no_config(const std::vector<ModuleKeys>& modules, const Modules& unscaled,
                                             const AdapterContext& context) {
  const auto find_prefix = [&](std::string_view prefix) {
    const auto found = std::ranges::find_if(unscaled, [&](const auto* each) { return each->name.starts_with(prefix); });
    return found == unscaled.end() ? nullptr : *found;
  };
  const ModuleKeys* from_peft = find_prefix(kPeftPrefix);
  if (from_peft != nullptr && (!context.nearby_config.empty() || !context.is_published_alone)) {
    throw with_example_config(missing_config(context.label, "PEFT", "adapter_config.json"), *from_peft);
  }
  for (const std::string_view prefix : kVoxCpmPrefixes) {
    if (find_prefix(prefix) != nullptr) throw missing_config(context.label, "VoxCPM", "lora_config.json");
  }
  for (const ModuleKeys* module : unscaled) {
    // Where ai-toolkit keeps the dots in its names, it sets alpha to the rank.
    if (!module->has("magnitude") || module->name.find('.') != std::string::npos) continue;
    throw undecided(*module, context.label, " is a DoRA of ai-toolkit, which does not save the linear_alpha that it",
                    " was trained with");
  }
  if (from_peft != nullptr) {
    return Warning(context.label, " has PEFT's keys and no alpha, so it is merged at scale 1, as image and video",
                   " programs load it. If it was trained with an alpha other than its rank, ",
                   rescaling_advice(modules, unscaled, "alpha / rank"));
  }
  if (unscaled.empty() || context.nearby_config.empty()) return std::nullopt;
  return Warning(context.label, " is merged at scale 1, without ", context.nearby_config, ", which may belong to other",
                 " weights in that folder. If it is this adapter's, put the two in a folder of their own.");
}

// The header's config names prefixes that these modules lack, as after a renaming.
std::optional<Warning> renamed_keys_warning(const std::vector<ModuleKeys>& modules, const Modules& unscaled,
                                            const AdapterContext& context) {
  if (unscaled.empty() || context.configured_prefixes.empty()) return std::nullopt;
  std::string prefixes;
  for (const std::string& prefix : context.configured_prefixes) prefixes += (prefixes.empty() ? "" : " or ") + prefix;
  return Warning(context.label, ": the header's alpha is for keys that start with ", prefixes, ", so ", unscaled.size(),
                 " modules, such as ", unscaled.front()->name, ", are merged at scale 1. If their factors were not",
                 " scaled when they were renamed, ", rescaling_advice(modules, unscaled, "alpha / rank"));
}

// An alpha in the header, which may have outlived a conversion that folded it into the factors.
struct RecordedAlpha {
  std::string entry;
  double alpha = 0;
  bool is_stabilised = false;
  bool is_settled_by_config = true;  // otherwise it only earns a warning
};

// The alpha among these entries, unless the rank beside it shows that the scale was 1.
std::optional<RecordedAlpha> alpha_among(const Value& entries, const std::string& where) {
  for (const std::string_view name : kAlphaEntries) {
    const double alpha = recorded_number(entries, name);
    if (alpha == 0) continue;
    const bool is_stabilised = value_in(entries["use_rslora"]) == Value{true};
    const auto equals_alpha = [&](std::string_view rank) { return recorded_number(entries, rank) == alpha; };
    if (!is_stabilised && std::ranges::any_of(kRankEntries, equals_alpha)) return std::nullopt;
    // kohya's trainers always write alpha tensors, and its converters fold them into the factors. A GGUF has no config.
    const bool takes_config = name != "ss_network_alpha" && !entries.contains("general.architecture");
    return RecordedAlpha{text(where, name), alpha, is_stabilised, takes_config};
  }
  return std::nullopt;
}

std::optional<RecordedAlpha> recorded_alpha(const Value& metadata) {
  if (metadata.contains("ot_revision")) return std::nullopt;  // OneTrainer folds alpha wherever it leaves it out
  if (std::optional<RecordedAlpha> found = alpha_among(metadata, "")) return found;
  int64_t bytes = 0;
  for (const auto& [key, value] : metadata.members()) {
    const auto* written = value.as<std::string>();
    if (!key.ends_with("config") || written == nullptr) continue;
    bytes += std::ssize(*written);
    if (bytes > limit::kHeaderConfig.most) break;
    if (auto found = alpha_among(object_in(value), key.substr(0, limit::kName.most) + "'s ")) return found;
  }
  return std::nullopt;
}

// Throws if the header records another scale than 1, and one short config could say which holds. Otherwise warns of it.
std::optional<Warning> check_recorded_alpha(const std::vector<ModuleKeys>& modules, const Modules& unscaled,
                                            const AdapterContext& context) {
  if (unscaled.empty() || !context.configured_prefixes.empty()) return std::nullopt;
  const std::optional<RecordedAlpha> record = recorded_alpha(context.metadata);
  if (!record) return std::nullopt;
  for (const ModuleKeys* module : unscaled) {
    const int64_t rank = module->rank().value_or(0);
    const double divisor = record->is_stabilised ? std::sqrt(rank) : static_cast<double>(rank);
    if (rank == 0 || record->alpha == divisor) continue;
    const std::string finding = text(context.label, " has no alpha tensors, but its header records ", record->entry,
                                     " ", record->alpha, " for rank ", rank);
    const std::string scale = four_digits(record->alpha / divisor);
    const auto is_like = [&](const ModuleKeys& other) {
      return other.scaled_algorithm().empty() ||
             (!other.states_scale() && other.scaled_algorithm() == "LORA" && other.rank() == rank);
    };
    if (record->is_settled_by_config && std::ranges::all_of(modules, is_like)) {
      throw undecided(*module, finding, ". Its scale is ", scale, ", by a lora_alpha of ",
                      record->alpha * static_cast<double>(rank) / divisor,
                      ", or 1 if a conversion has folded that into the factors");
    }
    return Warning(finding, ". It is merged at scale 1. If no conversion has folded that alpha into the factors, ",
                   rescaling_advice(modules, unscaled, scale));
  }
  return std::nullopt;
}

// The header records a scale as such. It may also be the strength that the author recommends.
std::optional<Warning> recorded_scale_warning(const Modules& unscaled, const AdapterContext& context) {
  for (const std::string_view entry : kScaleEntries) {
    const double scale = recorded_number(context.metadata, entry);
    if (unscaled.empty() || scale == 0 || scale == 1) continue;
    return Warning(context.label, " is merged at scale 1, but its header records ", entry, " ", scale,
                   ". If that is not part of the factors, multiply the strength by it.");
  }
  return std::nullopt;
}

}  // namespace

std::string four_digits(double number) { return text(std::setprecision(4), number); }

double recorded_number(const Value& metadata, std::string_view key) {
  const double number = value_in(metadata[key]).number().value_or(0);
  return std::isfinite(number) ? number : 0;
}

std::string_view ModuleKeys::scaled_algorithm() const {
  for (const auto& [suffix, algorithm] : kRankedFactors) {
    if (has(suffix)) return algorithm;
  }
  return is_whole_lokr() ? "LOKR" : "";
}

bool ModuleKeys::is_linear_in_scale() const {
  const auto is_scaled = [](const auto& part) {
    const std::string_view suffix = part.first;
    return (suffix.starts_with("lora_") && suffix != "lora_magnitude_vector") || suffix.starts_with("hada_") ||
           suffix.starts_with("lokr_") || suffix == "alpha" || suffix == "scalar";
  };
  return std::ranges::all_of(parts, is_scaled);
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
    return suffix.empty() || suffix == "alpha" || suffix == "scale" || suffix == "scalar";
  };
  if (tensors.empty() || !std::ranges::all_of(tensors, is_plain_weight)) return;
  throw Error(code::kInvalidFile, label, " is not an adapter: it holds plain weights, such as ", tensors.front().name(),
              ", as a whole model or an embedding does.")
      .with(remedy::kSwapInputs);
}

std::vector<Warning> check_adapter_scales(const AdapterData& adapter, const AdapterContext& context) {
  const std::vector<ModuleKeys> modules = keys_by_module(adapter.tensors);
  Modules unscaled;
  for (const ModuleKeys& module : modules) {
    if (!adapter.scalings.contains(module.name) && module.lacks_scale()) unscaled.push_back(&module);
  }
  std::vector<Warning> warnings;
  for (const std::optional<Warning>& warning :
       {check_needs_no_config(modules, unscaled, context), renamed_keys_warning(modules, unscaled, context),
        check_recorded_alpha(modules, unscaled, context), recorded_scale_warning(unscaled, context)}) {
    if (warning) warnings.push_back(*warning);
  }
  return warnings;
}

}  // namespace lorabake
