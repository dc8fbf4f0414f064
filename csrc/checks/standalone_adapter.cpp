#include "checks/standalone_adapter.h"

#include <filesystem>
#include <map>

#include "adapter/description.h"
#include "base/limits.h"
#include "base/os.h"
#include "base/text.h"
#include "checks/adapter_scales.h"
#include "checks/trainer_headers.h"
#include "formats/json.h"

namespace lorabake {
namespace {

constexpr std::string_view kConfigFiles[] = {"adapter_config.json", "lora_config.json"};
// What trainers call the weights that they save with one of those.
constexpr std::string_view kConfiguredFiles[] = {"adapter_model.safetensors", "adapters.safetensors",
                                                 "lora_weights.safetensors"};
constexpr std::string_view kHeaderConfig = "lora_adapter_metadata";
// The fields of a PEFT config that are checked one by one, and those that cannot change the merged weights.
constexpr std::string_view kUnderstoodFields[] = {
    "r", "lora_alpha", "peft_type", "init_lora_weights", "use_dora",
    //
    "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_bias", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "target_modules", "task_type"};

using Configs = std::map<std::string, Value::Object>;  // by the prefix of the keys that each is for

// What a plain config says of each module.
struct PlainConfig {
  std::optional<double> alpha;
  std::optional<double> rank;
  bool is_dora = false;
};

template <class... Parts>
Error needs_config(const AdapterData& adapter, const Parts&... why) {
  return Error(code::kInvalidConfig, adapter.name, " ", why..., ".").with(remedy::kConvertAdapter);
}

std::string prefix_of(const std::string& key) { return key.substr(0, key.find('.') + 1); }

// PEFT's config says how OFT's rotations were computed.
bool lacks_series_terms(const ModuleKeys& module) {
  return module.has("oft_R.weight") && !module.has("oft_series_terms");
}

// DiffSynth-Studio trains MiniMax H3's fused layer in either of two row orders, under these keys.
bool has_unknown_row_order(const Tensor& tensor) {
  return tensor.name().ends_with(".attn.qkv_proj.lora_B.default.weight") &&
         tensor.name().find("blocks.") != std::string::npos;
}

// Throws if a config beside the file may hold its scale.
void check_folder(const AdapterData& adapter, const std::vector<ModuleKeys>& modules,
                  const std::filesystem::path& path) {
  const std::string name = lower_case(os::name_of(path.filename()));
  const bool is_configured = std::ranges::any_of(kConfiguredFiles, [&](auto known) { return name.ends_with(known); });
  if (!is_configured && std::ranges::any_of(modules, &ModuleKeys::states_scale)) return;
  for (const std::string_view config : kConfigFiles) {
    if (std::error_code unreadable; std::filesystem::exists(path.parent_path() / config, unreadable)) {
      throw needs_config(adapter, "has its scale in the ", config, " beside it");
    }
  }
}

// diffusers writes each component's PEFT config into the header: as one JSON entry, or as an entry for each field.
Configs header_configs(const AdapterData& adapter, const Value& metadata) {
  const bool is_document = metadata[kHeaderConfig].as<std::string>() != nullptr;
  int64_t bytes = 0;
  const auto parse_within_limit = [&](const std::string& key, const Value& value) {
    const auto* written = value.as<std::string>();
    bytes += std::ssize(key) + (written != nullptr ? std::ssize(*written) : 0);
    limit::kHeaderConfig.check(bytes, "the config in the header of ", adapter.name);
    return value_in(value);
  };
  const Value document = is_document ? parse_within_limit("", metadata[kHeaderConfig]) : Value();
  if (is_document && document.as<Value::Object>() == nullptr) {
    throw needs_config(adapter, "has a ", kHeaderConfig, " that is no JSON object");
  }

  const Value::Object& entries = (is_document ? document : metadata).members();
  Configs configs;
  for (const auto& [key, value] : entries) {
    if (is_document || key.ends_with(".lora_alpha")) configs.try_emplace(prefix_of(key));
  }
  for (const auto& [key, value] : entries) {
    const auto config = configs.find(prefix_of(key));
    if (config == configs.end()) continue;
    config->second.push_back({key.substr(config->first.size()), is_document ? value : parse_within_limit(key, value)});
  }
  return configs;
}

// Whether it is ordinary LoRA on an unchanged base, with one alpha and one rank throughout.
bool is_plain(const Value& config) {
  const auto is_understood = [](const Member& field) {
    return !field.value.is_truthy() || std::ranges::count(kUnderstoodFields, field.key) != 0;
  };
  const auto* method = config["peft_type"].as<std::string>();
  const auto* start = config["init_lora_weights"].as<std::string>();
  return std::ranges::all_of(config.members(), is_understood) &&
         (method == nullptr || *method == "LORA" || *method == "PeftType.LORA") &&
         (start == nullptr || *start == "gaussian");
}

bool agrees(const PlainConfig& config, const ModuleInfo& info, const ModuleKeys& module) {
  if (!config.alpha || !info.rank || !module.has("lora_down.weight")) return false;
  const bool has_magnitude = module.has("lora_magnitude_vector") || module.has("dora_scale");
  const auto rank = static_cast<double>(*info.rank);
  return config.rank.value_or(rank) == rank && info.scaling == static_cast<float>(*config.alpha / rank) &&
         (has_magnitude || !config.is_dora);
}

// The scales that the header's configs confirm, by module. Throws if they may give another than the tensors do.
std::map<std::string, double> confirmed_scales(const AdapterData& adapter, const std::vector<ModuleKeys>& modules,
                                               Configs written) {
  if (written.empty()) return {};
  const auto differs = [&] {
    return needs_config(adapter, "has a config in its header that may give another scale than its tensors do");
  };
  std::map<std::string, PlainConfig> configs;
  for (auto& [prefix, fields] : written) {
    const Value config = {std::move(fields)};
    if (!is_plain(config)) throw differs();
    configs[prefix] = {config["lora_alpha"].number(), config["r"].number(), config["use_dora"].is_truthy()};
  }
  std::map<std::string_view, const ModuleKeys*> by_name;
  for (const ModuleKeys& module : modules) by_name.emplace(module.name, &module);

  std::map<std::string, double> scales;
  for (const ModuleInfo& info : describe(adapter, false)) {
    if (!info.scaling) continue;
    const ModuleKeys& module = *by_name.at(info.module);
    auto config = configs.find(prefix_of(module.name));
    if (config == configs.end()) config = configs.find("");
    if (config == configs.end() ? module.lacks_scale() : !agrees(config->second, info, module)) throw differs();
    if (config != configs.end()) scales[module.name] = *info.scaling;
  }
  return scales;
}

}  // namespace

std::vector<Warning> check_stands_alone(AdapterData& adapter, const Value& metadata, const std::string& path) {
  check_adapter_header(adapter.name, adapter.tensors.size(), metadata);
  check_adapter_keys(adapter.name, adapter.tensors);
  if (std::ranges::any_of(adapter.tensors, has_unknown_row_order)) {
    throw Error(code::kUnsupported, adapter.name, " has DiffSynth-Studio's keys for MiniMax H3, which do not say in",
                " which order the rows of qkv_proj are.")
        .with(remedy::kUseCommand);
  }
  const std::vector<ModuleKeys> modules = keys_by_module(adapter.tensors);
  if (!path.empty()) check_folder(adapter, modules, os::path_named(path));
  for (const ModuleKeys& module : modules) {
    if (module.name.starts_with(kPeftPrefix) && lacks_series_terms(module)) {
      throw needs_config(adapter, "has PEFT's keys for OFT, whose rotations are described in a config");
    }
  }
  adapter.scalings.merge(confirmed_scales(adapter, modules, header_configs(adapter, metadata)));
  std::vector<Warning> warnings = apply_header(adapter, adapter.name, metadata);
  for (Warning& warning : check_adapter_scales(adapter, {adapter.name, metadata, {}, {}, false})) {
    warnings.push_back(std::move(warning));
  }
  return warnings;
}

}  // namespace lorabake
