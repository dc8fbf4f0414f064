#include "trainers/voxcpm.h"

#include <cmath>
#include <set>

#include "base/phrases.h"
#include "quant/codec.h"
#include "trainers/fields.h"

namespace lorabake::trainers {
namespace {

constexpr const char* kOnlyInVersion2 = "fusion_concat_proj";

struct VoxGroup {
  const char* switch_name;
  const char* name_list;
  Names default_names;
  Names roots;  // a name is the last level of a path under one; under "" it is the whole path
};

std::vector<VoxGroup> vox_groups() {
  const Names attention = {"q_proj", "v_proj", "k_proj", "o_proj"};
  return {{"enable_lm", "target_modules_lm", attention, {"base_lm", "residual_lm"}},
          {"enable_dit", "target_modules_dit", attention, {"feat_decoder.estimator"}},
          {"enable_proj",
           "target_proj_modules",
           {"enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj", kOnlyInVersion2},
           {""}}};
}

using LinearLayers = ByName<const Target*>;

bool is_float(const Tensor& tensor) {
  return is_among(tensor.type().name, {"F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"});
}

LinearLayers linear_layers(const ModelTargets& model) {
  LinearLayers layers;
  for (const std::string& name : model.names()) {
    const Target* target =
        name.ends_with(".weight") && !name.ends_with("embed_tokens.weight") ? model.parameter(name) : nullptr;
    if (target != nullptr && target->shape.axes.size() == 2) layers.add(without_suffix(name, ".weight"), target);
  }
  return layers;
}

std::set<std::string> listed_names(const Fields& fields, const VoxGroup& group, const ModelTargets& model) {
  std::set<std::string> names;
  if (!fields.has(group.name_list)) {
    const auto is_version_2 = [](const ModelView& view) { return view.config["architecture"].text() == "voxcpm2"; };
    names.insert(group.default_names.begin(), group.default_names.end());
    if (std::ranges::none_of(model.views(), is_version_2) && model.weight(kOnlyInVersion2) == nullptr)
      names.erase(kOnlyInVersion2);
    return names;
  }
  for (const Value& name : fields[group.name_list].items()) names.insert(name.text());
  if (names.empty() || names.contains("")) throw fields.invalid(group.name_list, "a non-empty list of non-empty names");
  return names;
}

Error no_such_layers(const Fields& fields, const VoxGroup& group, const std::string& root, const Names& missing,
                     const ModelTargets& model) {
  const Error error(code::kWrongModel,
                    cat(fields.label(), ": ", group.name_list, " has names that match no linear layer ",
                        root.empty() ? "at the model's root" : "under " + root, ": ", listed(missing)));
  const bool is_half_given = model.views().size() == 1 && model.views().front().is_gguf();
  return is_half_given ? error.with(remedy::kVoxCpmFiles)
                       : error.with(remedy::kInWords, "use the VoxCPM model that the adapter was trained on");
}

// The layers that the config targets. Without a model, only the config is checked.
LinearLayers targeted_layers(const Fields& fields, const ModelTargets& model) {
  const LinearLayers layers = linear_layers(model);
  LinearLayers targets;
  Names disabled;
  for (const VoxGroup& group : vox_groups()) {
    if (fields.has(group.switch_name) && fields[group.switch_name].as<bool>() == nullptr)
      throw fields.invalid(group.switch_name, "true or false");
    if (!fields.is_on(group.switch_name)) {
      disabled.emplace_back(group.switch_name);
      continue;
    }
    const std::set<std::string> names = listed_names(fields, group, model);
    for (const std::string& root : model.is_given() ? group.roots : Names()) {
      std::set<std::string> missing = names;
      for (const auto& [module, target] : layers) {
        const std::string name = root.empty() ? module : module.starts_with(root + ".") ? last_level(module) : "";
        if (names.contains(name)) targets.add(module, target);
        missing.erase(name);
      }
      if (!missing.empty()) throw no_such_layers(fields, group, root, {missing.begin(), missing.end()}, model);
    }
  }
  if (disabled.size() < vox_groups().size()) return targets;
  throw Error(code::kInvalidConfig,
              cat(fields.label(), " targets no layer: one of ", joined(disabled, ", "), " must be true."));
}

void check_vox_keys(const std::string& label, const ByName<Tensor>& tensors, const LinearLayers& targets) {
  Names missing = combined(targets.names(), {".lora_A", ".lora_B"});
  Names unexpected = tensors.names();
  std::erase_if(unexpected, [expected = std::set(missing.begin(), missing.end())](const std::string& key) {
    return expected.contains(key);
  });
  std::erase_if(missing, [&](const std::string& key) { return tensors.contains(key); });
  if (missing.empty() && unexpected.empty()) return;
  throw Error(unexpected.empty() ? code::kIncompleteAdapter : code::kUnmatchedKeys,
              cat(label, " must hold exactly lora_A and lora_B for each layer that its config targets. ",
                  missing.empty() ? "" : cat("Missing: ", listed(missing), ". "),
                  unexpected.empty() ? "" : cat("Unexpected: ", listed(unexpected), ". "),
                  "Use the config and the base model that it was trained with."));
}

void check_vox_base(const std::string& module, const Target& target, const ModelView& view) {
  for (const Placement& placement : target.placements) {
    const Tensor* tensor = view.tensors.find(placement.tensor);
    if (tensor == nullptr ||
        (tensor->bytes() > 0 && (is_float(*tensor) || (view.is_gguf() && tensor->type().is_blocked()))))
      continue;
    throw Error(code::kUnsupported, cat("The base weight of ", module, " must be floating point and have data, but is ",
                                        tensor->bytes() > 0 ? tensor->type().name : "empty",
                                        ". Merge into the original checkpoint, or into its GGUF files."));
  }
}

void check_vox_factor(const std::string& label, const Tensor& factor, const Shape& shape) {
  const std::string where = cat(label, ": ", factor.name());
  if (factor.shape() != shape) {
    throw Error(code::kShapeMismatch,
                cat(where, " has the shape ", shape_text(factor.shape()), ", but the model and the config's r ask for ",
                    shape_text(shape), ". Use those that it was trained with."));
  }
  if (!is_float(factor))
    throw Error(code::kUnsupported, cat(where, " must be floating point, but is ", factor.type().name, "."));
  if (std::ranges::all_of(read_values(factor), [](float value) { return std::isfinite(value); })) return;
  throw Error(code::kNotFinite, where + " holds NaN or infinity. Use an earlier checkpoint.");
}

}  // namespace

ResolvedAdapter resolve_voxcpm(const OpenedAdapter& adapter, const ModelTargets& model) {
  const Fields outer(adapter.config_path(), adapter.config);
  if (!outer["lora_config"].is_object())
    throw outer.invalid("lora_config", "an object that holds r, alpha and the enable_* switches");
  const Fields& fields = outer.section("lora_config");
  const int64_t rank = as_index(fields["r"]).value_or(0);
  if (rank == 0) throw fields.invalid("r", "an integer above 0");
  const double scale = fields.number("alpha") / static_cast<double>(rank);
  const LinearLayers targets = targeted_layers(fields, model);

  const std::string& label = adapter.weights.path;
  AdapterData data = {adapter.name, adapter.weights.tensors, {}, "lora_config.json", {}};
  ByName<Tensor> tensors;
  for (const Tensor& tensor : data.tensors) {
    tensors.add(tensor.name(), tensor);
    data.scalings[parent_level(tensor.name())] = scale;
  }
  if (model.is_given()) check_vox_keys(label, tensors, targets);
  for (const auto& [module, target] : targets) {
    for (const ModelView& view : model.views()) check_vox_base(module, *target, view);
  }
  for (const auto& [module, target] : targets) {
    check_vox_factor(label, *tensors.find(module + ".lora_A"), {rank, target->shape.axes[1]});
    check_vox_factor(label, *tensors.find(module + ".lora_B"), {target->shape.axes[0], rank});
  }
  return {std::move(data)};
}

}  // namespace lorabake::trainers
