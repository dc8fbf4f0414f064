#include "families/language/checkpoint.h"

#include "base/limits.h"
#include "base/pattern.h"
#include "families/direct.h"
#include "families/language/architecture.h"
#include "families/language/experts.h"
#include "families/language/loading.h"
#include "families/language/spellings.h"
#include "families/language/ties.h"
#include "families/packed.h"

namespace lorabake::families {
namespace {

bool has_name_with(const Parameters& parameters, std::string_view part) {
  return parameters.any_name([part](const std::string& name) { return holds(name, part); });
}

// Turns `Conv1D` layers to [out, in], and says whether there are any. Where the architecture does not tell, the first
// layer that widens its input does: [d, 3·d] or [d, 4·d] is `Conv1D`.
bool transpose_conv1d(Parameters& parameters, bool is_known_to_have) {
  const Pattern& layer = pattern(R"((^|\.)h\.\d+\.(attn|crossattention|mlp)\.(\w+)\.weight$)");
  std::vector<TargetPtr*> layers;
  std::optional<bool> is_conv1d = is_known_to_have ? std::optional(true) : std::nullopt;
  for (auto& [name, target] : parameters) {
    const Match match = axes_of(target) == 2 && holds(name, "h.") ? layer.search(name) : Match();
    if (!match || !is_among(match[3], kConv1dLayers)) continue;
    layers.push_back(&target);
    if (!is_conv1d && ends_with_any(name, {".attn.c_attn.weight", ".c_fc.weight"})) {
      is_conv1d = column_count(target) == 3 * row_count(target) || column_count(target) == 4 * row_count(target);
    }
  }
  if (!is_conv1d.value_or(false)) return false;
  for (TargetPtr* target : layers) *target = transpose(*target);
  return !layers.empty();
}

struct ExpertHabits {
  bool are_alternating = false;
  bool are_held_transposed = false;
};

// Turns stacks to [experts, out, in]. Of an unknown architecture, the habits are what the tensors show.
ExpertHabits orient_experts(Parameters& parameters, const Architecture& architecture) {
  const ExpertHabits listed = {bool(architecture.row["has_alternating_experts"]),
                               bool(architecture.row["has_transposed_experts"])};
  const bool is_from_mlx = has_name_with(parameters, "switch_mlp") || has_name_with(parameters, "experts.gate_proj");
  const bool is_transposed = are_experts_transposed(parameters).value_or(listed.are_held_transposed && !is_from_mlx);
  if (is_transposed) transpose_stacks(parameters);
  if (!architecture.name.empty()) return listed;
  // Without a config, only gpt-oss has these biases. Qwen3-VL is transposed on disk but not in memory.
  return {is_transposed && has_name_with(parameters, "experts.gate_up_proj_bias"),
          is_transposed && !has_name_with(parameters, "visual.")};
}

// Adds the tensors that conversion would give, so that an adapter in llama.cpp's format is converted back.
void add_gguf_names(Parameters& parameters, const Row& architecture, const Value& config) {
  Parameters converted = converted_parameters(parameters, tables_of(architecture), Sizes(config));
  converted.set_all(packed_targets(converted, gguf_fusions(), config, Hints::none()));
  add_aliases(parameters, as_named(converted));
}

}  // namespace

ModelLayout checkpoint_layout(const ModelView& view, const Hints& hints) {
  const Value config = view.text_config();
  const std::string model_type = config["model_type"].text().substr(0, limit::kName.most);
  const Architecture architecture = architecture_of_type(model_type);
  const Row& row = architecture.row;
  const bool is_known = !architecture.name.empty();

  ModelLayout layout;
  Parameters parameters = own_parameters(view);
  const bool has_conv1d = transpose_conv1d(parameters, bool(row["has_conv1d"]));
  layout.ties = add_vocabulary(view, parameters, hints, row["head"].text());
  add_loaded_names(parameters, view.config);
  const ExpertHabits experts = orient_experts(parameters, architecture);
  if (const Row root = row["optional_root"]) {
    Named aliases = as_named(parameters);
    for (auto& [name, target] : aliases) name = without_prefix(name, root.text());
    add_aliases(parameters, aliases);
  }
  add_spellings(parameters, config, hints, row["interleaved"].names(), experts.are_alternating);
  constexpr auto kGgufKey = R"(blk[._]\d|token_embd|output\.weight|output_norm|position_embd|token_types|cls\.)";
  if (is_known && hints.may_reach(kGgufKey)) add_gguf_names(parameters, row, config);

  // A checkpoint of the bare trunk lacks the attribute that holds it, which is mostly the model's type.
  Names roots = trunk_roots();
  if (!model_type.empty()) roots.push_back(model_type + ".");
  layout.components.push_back(whole_component(view, parameters, roots));
  const std::string named = view.config["architecture"].text().substr(0, limit::kName.most);
  layout.family = !model_type.empty() ? model_type : !named.empty() ? named : "unknown";
  layout.architecture = architecture.name;
  layout.is_generic = !is_known && !has_conv1d;
  layout.has_transposed_experts = experts.are_held_transposed;
  layout.flags_experts = row["flags_experts"] || architecture_of_type(view.model_type()).row["flags_experts"];
  if (!is_known && hints.shapes().any_name([](const std::string& key) { return key.starts_with("blk."); })) {
    layout.mismatch_advice = Warning(
        "An adapter in llama.cpp's GGUF format can be merged into safetensors only if the model is a folder whose "
        "config.json names an architecture that lorabake knows.");
  }
  return layout;
}

}  // namespace lorabake::families
