#include "trainers/single_file.h"

#include "base/paths.h"
#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"
#include "checks/adapter_scales.h"
#include "checks/configs.h"
#include "checks/trainer_headers.h"
#include "families/diffusion/recognition.h"
#include "formats/json.h"
#include "trainers/peft/config.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

constexpr const char* kDiffusersConfigKey = "lora_adapter_metadata";

std::string first_level(const std::string& key) { return key.substr(0, key.find('.') + 1); }

// Header entries are strings, which writers make with `json.dumps` or with `str`.
Value flat_value(const Value& entry) {
  if (entry.as<std::string>() == nullptr) return entry;
  const Value spelled = {replaced(entry.text(), "'", "\"")};
  const Value value = value_in(spelled);
  return value == spelled ? entry : value;
}

// The entries under the prefixes that have a `lora_alpha`.
Value flat_config(const Value& metadata, const std::string& label) {
  std::set<std::string> prefixes;
  for (const Member& entry : metadata.members()) {
    if (entry.key.ends_with(".lora_alpha")) prefixes.insert(without_suffix(entry.key, "lora_alpha"));
  }
  Value::Object entries;
  int64_t values = 0;
  for (const auto& [key, value] : metadata.members()) {
    if (!prefixes.contains(first_level(key))) continue;
    values += count_values(value.text());
    if (values > limit::kAdapterConfigValues) {
      throw Error(code::kInvalidConfig, cat(label, ": the config in its header is over the limit of ",
                                            grouped(limit::kAdapterConfigValues), " values."));
    }
    entries.push_back({key, flat_value(value)});
  }
  return {std::move(entries)};
}

// diffusers writes each component's PEFT config into the header: as one JSON entry, or as an entry for each field.
class HeaderConfigs {
 public:
  explicit HeaderConfigs(const OpenedAdapter& adapter) {
    constexpr size_t kMostComponents = 16;
    const auto* document = adapter.weights.metadata[kDiffusersConfigKey].as<std::string>();
    source_ = cat("the header's ", document != nullptr ? kDiffusersConfigKey : "lora_alpha");
    const std::string label = cat(adapter.path, ": ", source_);
    const Value entries = document != nullptr ? parse_config(*document, label, limit::kAdapterConfigValues)
                                              : flat_config(adapter.weights.metadata, adapter.path);
    for (const auto& [key, value] : entries.members()) {
      const std::string prefix = first_level(key);
      std::get<Value::Object>(sections_.add(prefix, {Value::Object()}).content)
          .push_back({key.substr(prefix.size()), value});
      if (sections_.size() > kMostComponents)
        throw Error(code::kInvalidConfig, text(label, " describes over ", kMostComponents, " components."));
    }
    // SimpleTuner notes when it keeps the halves of MiniMax H3's gated layer swapped, under diffusers' name.
    const auto is_gated = [](const Tensor& tensor) { return holds(tensor.name(), ".ff.net.0.proj."); };
    const Names harmless =
        std::ranges::any_of(adapter.weights.tensors, is_gated) ? Names() : Names{"swiglu_gate_first"};
    for (const auto& [prefix, fields] : sections_) {
      if (!fields.contains("lora_alpha") && !fields.contains("alpha")) continue;
      configs_.add(prefix,
                   std::make_shared<PeftConfig>(Fields(cat(adapter.path, ", ", source_), fields), budget_, harmless));
    }
  }

  const std::string& source() const { return source_; }
  Names prefixes() const { return configs_.names(); }

  std::optional<double> scale_of(const Layer& layer) const {
    const std::string prefix = configs_.contains(first_level(layer.name)) ? first_level(layer.name) : "";
    const auto config = configs_.get(prefix);
    if (!config) return std::nullopt;
    return config->scale_of(layer, without_prefix(layer.name.substr(prefix.size()), kPeftPrefix), true);
  }

 private:
  std::string source_;
  PatternBudget budget_;
  ByName<Value> sections_;  // by the prefix of the keys that each is for
  ByName<std::shared_ptr<const PeftConfig>> configs_;
};

// Renamed where the family's table says what a trainer's spelling means.
std::vector<Tensor> respelled(std::vector<Tensor> tensors, const std::string& family) {
  for (const auto& [expression, replacement] : families::family_named(family)["respellings"].entries()) {
    for (Tensor& tensor : tensors) {
      if (const Match match = pattern(expression).fullmatch(tensor.name()))
        tensor = tensor.renamed(match.expand(replacement.text()));
    }
  }
  return tensors;
}

bool hold_the_same(const Layer& first, const Layer& second) {
  return first.parts.size() == second.parts.size() && std::ranges::all_of(first.parts, [&](const auto& part) {
           return second.has(part.first) && are_equal(part.second, *second.get(part.first));
         });
}

// A file that is meant for several loaders may hold each layer under the prefix of each. Returns the copies' names.
Names drop_copies(Layers& layers) {
  ByName<const Layer*> firsts;
  Names copies;
  for (const Layer& layer : layers) {
    if (layer.algorithm() == nullptr) continue;
    const Layer* first = firsts.add(families::bare_path(layer.name), &layer);
    if (first != &layer && hold_the_same(*first, layer)) copies.push_back(layer.name);
  }
  std::erase_if(layers, [dropped = std::set(copies.begin(), copies.end())](const Layer& layer) {
    return dropped.contains(layer.name);
  });
  return copies;
}

// Adds what the trainer's header settles. Throws if a scale is still unknown.
ResolvedAdapter with_header(ResolvedAdapter resolved, const AdapterContext& context) {
  append(resolved.warnings, apply_header(resolved.data, context.label, context.metadata));
  append(resolved.warnings, check_adapter_scales(resolved.data, context));
  return resolved;
}

}  // namespace

ResolvedAdapter resolve_single_file(const OpenedAdapter& adapter, const ModelTargets& model) {
  const WeightsFile& weights = adapter.weights;
  AdapterContext context = {adapter.path, weights.metadata, {}, {}, false};
  if (adapter.convention == Convention::kLlamaCpp && weights.gguf_header) {
    return with_header({gguf_adapter(adapter.name, *weights.gguf_header)}, context);
  }
  Shapes shapes;
  for (const Tensor& tensor : model.is_given() ? std::vector<Tensor>() : weights.tensors)
    shapes.add(tensor.name(), tensor.shape());
  const std::string family = model.is_given() ? model.layout().family : families::diffusion_adapter_family(shapes);
  Layers layers = group_by_layer(respelled(weights.tensors, family));
  Warnings warnings;
  if (const Names copies = model.layout().has_denoiser ? drop_copies(layers) : Names(); !copies.empty()) {
    warnings.emplace_back(
        cat(adapter.path, " repeats ", first_of(copies), " under another prefix. Each is merged once."));
  }
  const HeaderConfigs configs(adapter);
  bool lacks_alpha = false;
  for (Layer& layer : layers) {
    if (layer.algorithm() == nullptr) continue;
    layer.scale = configs.scale_of(layer);
    lacks_alpha |= !layer.has("alpha") && !layer.has("scale");
  }
  AdapterData data = data_of(adapter.name, layers, "");
  if (!data.scalings.empty()) data.scaling_source = configs.source();
  if (adapter.lacks_header && lacks_alpha) {
    warnings.emplace_back(
        adapter.path +
        " has factors without an alpha, which are merged at scale 1. If it came from a file, whose "
        "header may hold the alpha, give that as the Adapter's metadata; metadata={} says that there is none.");
  }
  context.configured_prefixes = configs.prefixes();
  context.nearby_config = adapter.nearby_config;
  // Adapters for a denoiser are shared as one file, though not under PEFT's name for it.
  context.is_published_alone = (model.is_given() ? model.layout().has_denoiser : !family.empty()) &&
                               !lower_case(paths::name(adapter.path)).starts_with("adapter_model");
  return with_header({std::move(data), std::move(warnings)}, context);
}

}  // namespace lorabake::trainers
