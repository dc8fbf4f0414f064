#include "trainers/trainers.h"

#include "base/paths.h"
#include "base/text.h"
#include "checks/adapter_scales.h"
#include "checks/configs.h"
#include "formats/json_text.h"
#include "trainers/mlx.h"
#include "trainers/neighbours.h"
#include "trainers/peft/peft.h"
#include "trainers/single_file.h"
#include "trainers/voxcpm.h"

namespace lorabake {
namespace {

using namespace trainers;

void check_weights(const WeightsFile& weights) {
  check_adapter_header(weights.path, weights.tensors.size(), weights.metadata);
  for (const Tensor& tensor : weights.tensors) {
    if (std::ranges::count(tensor.name(), '.') < limit::kKeyLevels) continue;
    throw Error(code::kInvalidFile, text(weights.path, ": the key ", quoted_name(tensor.name()),
                                         " is over the limit of ", limit::kKeyLevels, " dotted parts."));
  }
}

std::string find_config(const WeightsFile& weights, const Folder& folder) {
  if (weights.gguf_header) return "";
  const std::string name = paths::name(weights.path);
  if (std::string own = folder.own_config(name); !own.empty()) return own;
  const auto is_scale = [](const Tensor& tensor) { return states_scale(parse_key(tensor.name()).suffix); };
  return std::ranges::any_of(weights.tensors, is_scale) ? "" : folder.unclaimed_config(name);
}

Convention convention_of(const OpenedAdapter& adapter) {
  const Value& config = adapter.config;
  const bool has_lower_case_pairs = std::ranges::any_of(adapter.weights.tensors, [](const Tensor& tensor) {
    return ends_with_any(tensor.name(), {".lora_a", ".lora_b"});
  });
  if (adapter.config_file) {
    const bool names_method = config.contains("peft_type");
    if (lower_case(paths::name(adapter.config_path())) == "lora_config.json" && !names_method)
      return Convention::kVoxCpm;
    // A config may have the fields of both MLX and PEFT. Then the keys decide.
    const bool has_mlx_fields = config.contains("lora_parameters") || config.contains("fine_tune_type");
    const bool is_mlx = (has_mlx_fields && (!names_method || has_lower_case_pairs)) ||
                        is_among("MLX", adapter.trainers.listed("convention"));
    return is_mlx ? Convention::kMlx : Convention::kPeft;
  }
  if (adapter.weights.gguf_header &&
      (adapter.weights.metadata["general.type"].text() == "adapter" || has_lower_case_pairs)) {
    return Convention::kLlamaCpp;
  }
  check_adapter_keys(adapter.weights.path, adapter.weights.tensors);
  return Convention::kSingleFile;
}

std::string declared_base_of(const OpenedAdapter& adapter) {
  for (const Value* source : {&adapter.config, &adapter.weights.metadata}) {
    // Where trainers and converters name the base, the most exact first.
    for (const char* field :
         {"base_model_name_or_path", "base_model", "model", "general.base_model.0.name",
          "general.base_model.0.repo_url", "ss_sd_model_name", "ss_base_model_version", "modelspec.architecture"}) {
      if (const std::string& name = (*source)[field].text(); !name.empty()) return name;
    }
  }
  return "";
}

// `files` and `folder` are evidence only beside a config.
void identify(OpenedAdapter& adapter, Names files, std::string folder) {
  const Evidence evidence = {adapter.config, adapter.weights.metadata, adapter.weights.tensors, std::move(files),
                             std::move(folder)};
  adapter.trainers = recognise(evidence);
  adapter.refusal = why_refused(evidence, adapter.trainers);
  adapter.convention = convention_of(adapter);
  adapter.declared_base = declared_base_of(adapter);
}

ResolvedAdapter resolve_by_convention(const OpenedAdapter& adapter, const ModelTargets& model) {
  switch (adapter.convention) {
    case Convention::kPeft:
      return resolve_peft(adapter, model);
    case Convention::kMlx:
      return resolve_mlx(adapter, model);
    case Convention::kVoxCpm:
      return resolve_voxcpm(adapter, model);
    default:
      return resolve_single_file(adapter, model);
  }
}

}  // namespace

OpenedAdapter open_adapter(const std::string& path, const AdapterOpener& opener) {
  OpenedAdapter adapter;
  adapter.weights = read_weights(find_adapter_file(path), opener);
  check_weights(adapter.weights);
  adapter.path = adapter.weights.path;
  adapter.name = display_name(adapter.path);
  const Folder folder(paths::parent(adapter.path));
  const std::string config = find_config(adapter.weights, folder);
  if (config.empty()) {
    adapter.nearby_config = folder.doubtful_config();
    identify(adapter, {}, "");
    return adapter;
  }
  std::string content = read_config_bytes(config);
  adapter.config = parse_config(config_text(content, config), config, limit::kAdapterConfigValues);
  adapter.config_file = Source::owning(std::move(content), config);
  adapter.path = paths::parent(adapter.path);
  identify(adapter, folder.names(), paths::name(paths::absolute(adapter.path)));
  if (adapter.convention == Convention::kPeft) adapter.side_files = find_side_files(adapter, folder, opener);
  adapter.strays = find_strays(adapter, folder, opener);
  return adapter;
}

OpenedAdapter adapter_of(std::string name, std::string label, std::vector<Tensor> tensors, Value metadata) {
  OpenedAdapter adapter;
  adapter.name = std::move(name);
  adapter.path = std::move(label);
  adapter.lacks_header = metadata.is_null();
  adapter.weights = {adapter.path, "memory", std::move(tensors), std::move(metadata)};
  check_weights(adapter.weights);
  identify(adapter, {}, "");
  return adapter;
}

std::string convention_name(Convention convention) {
  return std::array{"", "llama.cpp", "PEFT", "MLX", "VoxCPM"}.at(static_cast<size_t>(convention));
}

Shapes adapter_shapes(const OpenedAdapter& adapter) {
  const auto shapes_of = [](const std::vector<Tensor>& tensors) {
    Shapes shapes;
    for (const Tensor& tensor : tensors) shapes.set(tensor.name(), tensor.shape());
    return shapes;
  };
  if (adapter.convention == Convention::kPeft) return shapes_of(tensors_of(peft_layers(adapter)));
  if (adapter.convention == Convention::kMlx) return shapes_of(tensors_of(mlx_layers(adapter, {})));
  return shapes_of(adapter.weights.tensors);
}

void check_not_refused(const OpenedAdapter& adapter) {
  if (!adapter.refusal.empty())
    throw Error(code::kUnsupported, cat(adapter.path, " cannot be merged: ", adapter.refusal));
}

ResolvedAdapter resolve(const OpenedAdapter& adapter, const ModelTargets& model) {
  check_not_refused(adapter);
  ResolvedAdapter resolved = resolve_by_convention(adapter, model);
  Names of_files = adapter.weights.warnings;
  for (const WeightsFile& side : adapter.side_files) append(of_files, side.warnings);
  Warnings warnings(of_files.begin(), of_files.end());
  append(warnings, std::move(resolved.warnings));
  append(warnings, check_strays(adapter, model));
  const auto& scales = resolved.data.scalings;
  if (!scales.empty() && std::ranges::all_of(scales, [](const auto& entry) { return entry.second == 0; })) {
    warnings.emplace_back(cat(adapter.path, ": the ", adapter.convention == Convention::kMlx ? "scale" : "alpha",
                              " in ", resolved.data.scaling_source, " is 0, so its factors add nothing."));
  }
  resolved.warnings = std::move(warnings);
  return resolved;
}

std::string why_needs_model(const OpenedAdapter& adapter, const ResolvedAdapter& resolved) {
  if (adapter.convention == Convention::kPeft) return why_peft_needs_model(adapter, resolved);
  return adapter.convention == Convention::kMlx ? why_mlx_needs_model(adapter, resolved) : "";
}

}  // namespace lorabake
