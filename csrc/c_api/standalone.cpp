#include "c_api/standalone.h"

#include <filesystem>
#include <map>
#include <set>

#include "adapter/description.h"
#include "adapter/keys.h"
#include "base/limits.h"
#include "base/os.h"
#include "formats/json.h"

namespace lorabake::c_api {
namespace {

struct Convention {
  std::string_view trainer;
  std::string_view prefix;
};

// Trainers that keep the scale in a config, by how their modules' names begin.
constexpr Convention kConfiguredPrefixes[] = {{"PEFT", "base_model.model."}, {"VoxCPM", "base_lm."},
                                              {"VoxCPM", "residual_lm."},    {"VoxCPM", "feat_decoder.estimator."},
                                              {"VoxCPM", "enc_to_lm_proj"},  {"VoxCPM", "lm_to_dit_proj"},
                                              {"VoxCPM", "res_to_dit_proj"}, {"VoxCPM", "fusion_concat_proj"}};
constexpr std::string_view kConfigFiles[] = {"adapter_config.json", "lora_config.json"};
// What trainers call the weights that they save with one of those.
constexpr std::string_view kConfiguredFiles[] = {"adapter_model.safetensors", "adapters.safetensors",
                                                 "lora_weights.safetensors"};
constexpr std::string_view kConvertedVersion = "lorabake.adapter_version";
constexpr std::string_view kHeaderConfig = "lora_adapter_metadata";
// The fields of a PEFT config that are checked one by one, and those that cannot change the merged weights.
constexpr std::string_view kUnderstoodFields[] = {
    "r", "lora_alpha", "peft_type", "init_lora_weights", "use_dora",
    //
    "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_bias", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "target_modules", "task_type"};

using Roles = std::map<std::string, std::set<std::string_view>>;  // by module
using Configs = std::map<std::string, Value::Object>;             // by the prefix of the keys that each is for

// What a plain config says of each module.
struct PlainConfig {
  std::optional<double> alpha;
  std::optional<double> rank;
  bool is_dora = false;
};

template <class... Parts>
Error needs_config(const AdapterData& adapter, const Parts&... why) {
  return Error(code::kInvalidConfig, adapter.name, " ", why..., ", and this library reads no configs. Make a file that",
               " stands alone, in a folder without the config: lorabake convert --lora ADAPTER -o NAME.safetensors");
}

std::set<std::string_view> roles_of(const ModuleInfo& module) {
  std::set<std::string_view> roles;
  for (const std::string& key : module.keys) roles.insert(parse_key(key).suffix);
  return roles;
}

bool states_scale(const std::set<std::string_view>& roles) {
  return roles.contains("alpha") || roles.contains("scale");
}

// Whether the result depends on a number that the module's tensors leave out.
bool lacks_scale(const std::set<std::string_view>& roles) {
  if (roles.contains("oft_R.weight")) return !roles.contains("oft_series_terms");
  const auto is_scaled = [](std::string_view role) {
    return role == "lora_down.weight" || role == "lora_embedding_A" || role.starts_with("hada_") ||
           role.starts_with("lokr_");
  };
  return !states_scale(roles) && std::ranges::any_of(roles, is_scaled);
}

void check_keys(const AdapterData& adapter, const Roles& modules) {
  bool is_adapter = false;
  for (const auto& [module, roles] : modules) {
    if (module.ends_with(".lora_a") || module.ends_with(".lora_b")) {
      throw needs_config(adapter, "has MLX's or llama.cpp's keys without the scale that was saved with them");
    }
    // Whole models have parameters with these endings too.
    is_adapter |= std::ranges::any_of(
        roles, [](std::string_view role) { return !role.empty() && role != "alpha" && role != "scale"; });
    if (!lacks_scale(roles) || adapter.scalings.contains(module)) continue;
    for (const auto& [trainer, prefix] : kConfiguredPrefixes) {
      if (module.starts_with(prefix))
        throw needs_config(adapter, "has ", trainer, "'s keys, whose scale is in a config");
    }
  }
  if (!is_adapter) {
    throw Error(code::kInvalidFile, adapter.name, " is not an adapter: it holds ",
                modules.empty() ? "no tensors" : "plain weights, as a whole model or an embedding does");
  }
}

void check_folder(const AdapterData& adapter, const Roles& modules, const std::filesystem::path& path) {
  std::string name = os::name_of(path.filename());
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  const bool is_configured = std::ranges::any_of(kConfiguredFiles, [&](auto known) { return name.ends_with(known); });
  if (!is_configured && std::ranges::any_of(modules, [](const auto& entry) { return states_scale(entry.second); })) {
    return;
  }
  for (const std::string_view config : kConfigFiles) {
    std::error_code unreadable;
    if (std::filesystem::exists(path.parent_path() / config, unreadable)) {
      throw needs_config(adapter, "has its scale in the ", config, " beside it");
    }
  }
}

void check_tensors(const AdapterData& adapter, const std::string& path) {
  Roles modules;
  for (const Tensor& tensor : adapter.tensors) {
    const Key key = parse_key(tensor.name());
    modules[key.module].insert(key.suffix);
  }
  check_keys(adapter, modules);
  if (!path.empty()) check_folder(adapter, modules, os::path_named(path));
}

void check_version(const AdapterData& adapter, const Value& metadata) {
  const auto* version = metadata[kConvertedVersion].as<std::string>();
  if (version == nullptr || *version == "1") return;
  throw Error(code::kUnsupported, adapter.name, " was converted by a later lorabake; upgrade it");
}

// A header's entries are strings, which writers make with Python's json.dumps or str.
Value flat_value(const Value& entry) {
  const auto* written = entry.as<std::string>();
  if (written == nullptr) return entry;
  if (*written == "None") return {};
  if (*written == "True" || *written == "False") return {*written == "True"};
  try {
    return parse_json(*written, "");
  } catch (const Error&) {
    return entry;
  }
}

// diffusers writes each component's PEFT config into the header: as one JSON entry, or as an entry for each field.
Configs header_configs(const AdapterData& adapter, const Value& metadata) {
  const auto* document = metadata[kHeaderConfig].as<std::string>();
  int64_t bytes = 0;
  const auto count = [&](const std::string& key, const Value& value) {
    const auto* written = value.as<std::string>();
    bytes += std::ssize(key) + (written != nullptr ? std::ssize(*written) : 0);
    limit::kHeaderConfig.check(bytes, "the config in the header of ", adapter.name);
  };
  if (document != nullptr) count("", metadata[kHeaderConfig]);
  const Value parsed = document != nullptr ? flat_value({*document}) : Value();
  const auto* entries = (document != nullptr ? parsed : metadata).as<Value::Object>();
  if (entries == nullptr) throw needs_config(adapter, "has a ", kHeaderConfig, " that is no JSON object");
  const auto prefix_of = [](const std::string& key) { return key.substr(0, key.find('.') + 1); };

  Configs configs;
  for (const auto& [key, value] : *entries) {
    if (document != nullptr || key.ends_with(".lora_alpha")) configs.try_emplace(prefix_of(key));
  }
  for (const auto& [key, value] : *entries) {
    const auto config = configs.find(prefix_of(key));
    if (config == configs.end()) continue;
    if (document == nullptr) count(key, value);
    config->second.push_back({key.substr(config->first.size()), document != nullptr ? value : flat_value(value)});
  }
  return configs;
}

bool is_switched_off(const Value& value) {
  const auto is_empty = [](const auto* content) { return content != nullptr && content->empty(); };
  const auto* flag = value.as<bool>();
  return value.is_null() || (flag != nullptr && !*flag) || value.number() == 0 || is_empty(value.as<std::string>()) ||
         is_empty(value.as<Value::Array>()) || is_empty(value.as<Value::Object>());
}

// Ordinary LoRA on an unchanged base, with one alpha and one rank throughout.
bool is_plain(const Value& config) {
  const auto is_understood = [](const Member& field) {
    return is_switched_off(field.value) || std::ranges::count(kUnderstoodFields, field.key) != 0;
  };
  const auto* method = config["peft_type"].as<std::string>();
  const auto* start = config["init_lora_weights"].as<std::string>();
  return std::ranges::all_of(*config.as<Value::Object>(), is_understood) &&
         (method == nullptr || *method == "LORA" || *method == "PeftType.LORA") &&
         (start == nullptr || *start == "gaussian");
}

bool agrees(const PlainConfig& config, const ModuleInfo& module, const std::set<std::string_view>& roles) {
  if (!config.alpha || !module.rank || !roles.contains("lora_down.weight")) return false;
  const bool has_magnitude = roles.contains("lora_magnitude_vector") || roles.contains("dora_scale");
  const auto rank = static_cast<double>(*module.rank);
  return config.rank.value_or(rank) == rank && module.scaling == static_cast<float>(*config.alpha / rank) &&
         (has_magnitude || !config.is_dora);
}

void check_header_configs(const AdapterData& adapter, Configs written) {
  const auto differs = [&] {
    return needs_config(adapter, "has a config in its header that may give another scale than its tensors do");
  };
  std::map<std::string, PlainConfig> configs;
  for (auto& [prefix, fields] : written) {
    const Value config = {std::move(fields)};
    if (!is_plain(config)) throw differs();
    configs[prefix] = {config["lora_alpha"].number(), config["r"].number(), !is_switched_off(config["use_dora"])};
  }
  for (const ModuleInfo& module : describe(adapter, false)) {
    if (!module.scaling) continue;
    const std::set<std::string_view> roles = roles_of(module);
    auto config = configs.find(module.module.substr(0, module.module.find('.') + 1));
    if (config == configs.end()) config = configs.find("");
    if (config == configs.end() ? lacks_scale(roles) : !agrees(config->second, module, roles)) throw differs();
  }
}

// A training record outlives a conversion that folds alpha into the factors, so it is never applied.
std::vector<std::string> recorded_alpha_warnings(const AdapterData& adapter, const Value& metadata) {
  std::vector<ModuleInfo> modules;
  for (const char* entry : {"ss_network_alpha", "lora_alpha"}) {
    const double alpha = flat_value(metadata[entry]).number().value_or(0);
    if (alpha == 0) continue;
    if (modules.empty()) modules = describe(adapter, false);
    for (const ModuleInfo& module : modules) {
      if (!module.rank || !lacks_scale(roles_of(module)) || alpha == *module.rank) continue;
      return {text("it has no alpha tensors and is merged at scale 1, but its header records ", entry, " ", alpha,
                   " for rank ", *module.rank, ". If no conversion has folded that into the factors, multiply the",
                   " strength by ", alpha / *module.rank)};
    }
  }
  return {};
}

}  // namespace

std::vector<std::string> check_stands_alone(const AdapterData& adapter, const Value& metadata,
                                            const std::string& path) {
  check_version(adapter, metadata);
  check_tensors(adapter, path);
  Configs configs = header_configs(adapter, metadata);
  if (configs.empty()) return recorded_alpha_warnings(adapter, metadata);
  check_header_configs(adapter, std::move(configs));
  return {};
}

}  // namespace lorabake::c_api
