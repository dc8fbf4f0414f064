#include "trainers/peft/peft.h"

#include <utility>

#include "base/paths.h"
#include "checks/adapter_scales.h"
#include "trainers/peft/mergeable.h"
#include "trainers/peft/steps.h"

namespace lorabake::trainers {
namespace {

Layers trained_layers(const std::vector<Tensor>& tensors, const std::string& label, const Trainers& trainers) {
  Layers layers = read_peft_layers(tensors, label);
  drop_placeholders(layers, trainers);
  share_out_factors(layers);
  return layers;
}

Fields peft_fields(const OpenedAdapter& adapter) {
  if (adapter.config.contains("peft_type") || adapter.config.contains("lora_alpha"))
    return {adapter.config_path(), adapter.config};
  throw Error(code::kInvalidConfig, adapter.config_path() +
                                        " has neither PEFT's peft_type nor MLX's lora_parameters, so nothing says how "
                                        "its numbers make a scale. Merge it with the program that wrote it.");
}

// Gives each pair that has a trainer's own name the model's.
void take_model_names(Layers& layers, const PeftContext& context) {
  for (Layer& layer : layers) {
    const Names names = other_names(layer, context.adapter.trainers);
    const auto known = std::ranges::find_if(names, [&](const std::string& name) { return context.model.weight(name); });
    if (known != names.end()) layer.rename(*known);
  }
}

double layer_scale(const Layer& layer, const PeftConfig& config) {
  if (!layer.is_attention_output) return config.scale_of(layer, layer.path());
  // `out_proj` has the rank and alpha of the attention around it. Releases before 0.22 added its change twice.
  const Release release = config.release();
  const bool was_added_twice = release.number < (release.is_development ? Version{0, 21, 1} : Version{0, 22, 0});
  return config.scale_of(layer, without_suffix(layer.path(), ".out_proj")) * (was_added_twice ? 2 : 1);
}

// Takes out of `layers`, and returns, the tensors of saved top-level modules that the base lacks.
std::vector<Tensor> take_new_heads(Layers& layers, const PeftContext& context) {
  const Names saved = context.config.saved_modules();
  ByName<std::vector<Layer*>> by_root;
  for (Layer& layer : layers) by_root.add(layer.path().substr(0, layer.path().find('.'))).push_back(&layer);
  const auto is_of_the_base = [&](const Layer* layer) {
    return layer->algorithm() != nullptr || std::ranges::any_of(layer->parts, [&](const auto& part) {
             return context.model.parameter(part.second.name());
           });
  };
  std::vector<Tensor> tensors;
  for (const auto& [root, members] : by_root) {
    // Every language model has these, so one that is not found is a misfit, never a new head.
    if (is_among(root, {"lm_head", "embed_out", "embed_tokens", "output", "shared"})) continue;
    if (!ends_with_any(root, saved) || std::ranges::any_of(members, is_of_the_base)) continue;
    for (Layer* member : members) {
      for (const auto& [suffix, part] : std::exchange(member->parts, {})) {
        // An empty weight could claim any number of rows, and so of the model's labels.
        if (part.name().ends_with(".weight") && (part.shape().empty() || part.bytes() == 0)) {
          throw context.config.fields.disagreement(
              cat("saves a new head, but ", part.name(), " has the shape ", shape_text(part.shape())));
        }
        tensors.push_back(part.renamed(without_prefix(part.name(), kPeftPrefix)));
      }
    }
  }
  return tensors;
}

}  // namespace

Layers peft_layers(const OpenedAdapter& adapter) {
  if (adapter.side_files.empty())
    return trained_layers(adapter.weights.tensors, adapter.weights.path, adapter.trainers);
  std::vector<Tensor> tensors = adapter.weights.tensors;
  // Their keys come with all of PEFT's prefix, a part of it, or none.
  for (const WeightsFile& side : adapter.side_files) {
    for (const Tensor& tensor : side.tensors) {
      tensors.push_back(tensor.renamed(
          cat(kPeftPrefix, pattern(R"(^(module\.)?base_model\.(model\.)?)").replace_all(tensor.name(), ""))));
    }
  }
  return trained_layers(tensors, adapter.path, adapter.trainers);
}

ResolvedAdapter resolve_peft(const OpenedAdapter& adapter, const ModelTargets& model) {
  PatternBudget budget;
  const PeftConfig config(peft_fields(adapter), budget, adapter.trainers.listed("harmless_fields"));
  const PeftContext context = {adapter, config, model};
  Layers layers = peft_layers(adapter);
  const Layers own = adapter.side_files.empty()
                         ? layers
                         : trained_layers(adapter.weights.tensors, adapter.weights.path, adapter.trainers);
  check_gathered(layers, adapter.path);
  check_stacked_factors(layers, context);
  take_model_names(layers, context);
  resolve_parameters(layers, context);
  std::vector<Layer*> ordinary;  // not on bare parameters
  for (Layer& layer : layers) {
    if (layer.scale) continue;
    ordinary.push_back(&layer);
    if (layer.algorithm() != nullptr) layer.scale = layer_scale(layer, config);
  }
  check_announced(own, context);
  restore_rope_rows(layers, context);
  resolve_algorithms(layers, context);

  ResolvedAdapter resolved;
  if (!config.algorithm.ranked_factors.empty() && !config.fields.has(config.alpha_field)) {
    resolved.warnings.emplace_back(config.label(), " has no ", config.alpha_field, ", so PEFT's default of ",
                                   PeftConfig::kDefaultAlpha, " is used.");
  }
  if (model.is_given()) {
    if (model.layout().is_generic) orient_factors(ordinary, context);
    orient_saved_weights(layers, model);
    for (const Tie& tie : model.layout().ties) resolved.keeps_tied |= resolve_tie(layers, tie, context);
    grow_for_tokens(layers, model);
    append(resolved.warnings, lost_tie_warnings(layers, context));
    resolved.new_tensors = take_new_heads(layers, context);
  }
  resolved.data =
      data_of(adapter.name, layers,
              paths::name(config.label()) + (config.fields.is_on("use_rslora") ? " (rank-stabilised)" : ""));
  return resolved;
}

std::string why_peft_needs_model(const OpenedAdapter& adapter, const ResolvedAdapter& resolved) {
  for (const std::string& field : model_dependent_fields()) {
    if (adapter.config[field].is_truthy()) return "its config sets " + field;
  }
  const Layers layers = peft_layers(adapter);
  for (const Layer& layer : layers) {
    if (layer.stack_pair()) return cat("the factors of ", layer.path(), " have an axis of experts");
  }
  for (const Layer& layer : layers) {
    if (!other_names(layer, adapter.trainers).empty()) return layer.path() + " is its trainer's own name for a layer";
  }
  if (possible_rope_exporter(layers, adapter)) return "the order of its rows in q_proj and k_proj depends on the model";
  for (const Tensor& tensor : resolved.data.tensors) {
    if (tensor.shape().size() > 1 && is_among(parse_key(tensor.name()).suffix, {"", "set_weight"}))
      return "it holds the whole of " + tensor.name();
  }
  return "";
}

}  // namespace lorabake::trainers
