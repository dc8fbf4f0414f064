// With E experts, A is [E·r, in] and B is [out, E·r]. Expert e has rows e·r ... of A, but columns e::E of B: PEFT's
// order is `rank_major`. Some trainers have saved B `grouped_by_expert`, with its columns e·r ... too.

#include "base/phrases.h"
#include "trainers/peft/mergeable.h"
#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

// Keys do not name the parameter. Wrappers nest in the order that the module declares its parameters, first innermost.
constexpr std::array kDeclarationOrder = {"gate_up_proj", "gate_up_proj_bias", "gate_proj",
                                          "up_proj",      "down_proj",         "down_proj_bias"};

constexpr const char* kGrouped = "grouped_by_expert";
constexpr const char* kRankMajor = "rank_major";

bool is_parameter_of(const Layer& layer, const std::string& targeted, const ModelTargets& model) {
  if (const std::string owner = parent_level(targeted); !owner.empty())
    return ("." + layer.path()).ends_with("." + owner);
  // A lone name fits any module that has such a parameter, and not one that has such a layer.
  const std::string parameter = last_level(targeted);
  return layer.leaf() == "experts" || parameter == "weight" ||
         model.parameter(cat(layer.name, ".", parameter)) != nullptr;
}

// One for each of the layer's `pairs`, the innermost first; or none if it is an ordinary layer.
Names parameters_of(const Layer& layer, size_t pairs, const Names& targeted, const PeftContext& context) {
  std::set<std::string> found;
  for (const std::string& name : targeted) {
    if (is_parameter_of(layer, name, context.model)) found.insert(last_level(name));
  }
  Names names(found.begin(), found.end());
  if (names.size() <= 1 && pairs == 1) return names;
  if (names.size() != pairs) {
    throw context.config.fields.disagreement(
        text("targets ", names.size(), " parameters of ", layer.name, ", which has ", pairs, " pairs"));
  }
  Names in_order(kDeclarationOrder.begin(), kDeclarationOrder.end());
  std::erase_if(in_order, [&](const std::string& name) { return !found.contains(name); });
  if (in_order.size() == pairs) return in_order;
  throw Error(code::kUnsupported,
              cat(context.config.label(), " targets several parameters of ", layer.name, " (", listed(names),
                  "), and only the model's code tells which pair belongs to which. Merge it in PEFT, with "
                  "merge_and_unload()."));
}

// Returns whether the parameter is a stack.
bool bind_to_parameter(Layer& layer, const std::string& parameter, const PeftContext& context) {
  const Tensor down = *layer.get(kDown);
  const Tensor up = *layer.get(kUp);
  const std::string path = cat(layer.path(), ".", parameter);
  const int64_t rank = context.config.rank_for(path);
  const int64_t experts = down.rows() / rank;
  const Target* target = context.model.parameter(cat(layer.name, ".", parameter));
  const bool has_three_axes = target != nullptr && target->shape.axes.size() == 3;
  const int64_t expected = target == nullptr ? experts : has_three_axes ? target->shape.axes[0] : 1;
  if (down.rows() % rank != 0 || experts != expected) {
    throw context.config.fields.disagreement(text("gives ", path, " the rank ", rank,
                                                  expected > 1 ? text(" for each of ", expected, " experts") : "",
                                                  ", but its lora_A has ", down.rows(), " rows"));
  }
  if (up.shape()[1] != down.rows()) {
    throw Error(code::kShapeMismatch,
                cat(down.name(), " ", shape_text(down.shape()), " does not fit its B ", shape_text(up.shape()), "."));
  }
  layer.scale = context.config.scale_for(path, rank);
  if (parameter != "weight") layer.rename(cat(layer.name, ".", parameter));
  if (experts == 1 && !has_three_axes) {
    // On a bare matrix, B·A has the shape that transformers holds it in.
    if (target != nullptr && is_held_transposed(layer, *target, context.model.layout())) layer.transpose_product();
    return false;
  }
  const Shape a = strides_of(down);
  const Shape b = strides_of(up);
  layer.put(kPeftDown, strided(down, {experts, rank, down.shape()[1]}, {rank * a[0], a[0], a[1]}));
  layer.put(kPeftUp, strided(up, {experts, up.rows(), rank}, {b[1], b[0], experts * b[1]}));
  return true;
}

// The config's word for the order of this stack, or none. It may stand for each parameter or for all, in two places.
std::string recorded_order(const Layer& layer, const Fields& config, const std::string& record) {
  std::vector<const Fields*> places;
  for (const Fields* fields : {&config, &config.section("auto_mapping")}) {
    if (!record.empty()) places.push_back(&fields->section(record).section("parameters").section(layer.leaf()));
    places.push_back(fields);
  }
  std::string first;
  for (const Fields* fields : places) {
    const std::string& order = fields->text(kExpertOrderField);
    if (order == "mixed") {
      throw Error(code::kUnsupported, fields->label() +
                                          ": the layers differ in the order of their experts, and it does not say how. "
                                          "Merge it in the process that trained it.");
    }
    if (!is_among(order, {"", kGrouped, kRankMajor}))
      throw fields->invalid(kExpertOrderField, cat("\"", kGrouped, "\" or \"", kRankMajor, "\""));
    if (first.empty()) first = order;
    if (!is_among(order, {"", first}))
      throw config.disagreement(cat("gives the experts of ", layer.name, " both values of ", kExpertOrderField));
  }
  return first;
}

void check_cannot_be_grouped(const Layer& layer, const Row& trainer, std::optional<bool> is_transposed,
                             const PeftContext& context) {
  const Row packing = trainer["expert_packing"];
  const Shape& up = layer.get(kUp)->shape();
  const bool is_at_risk =
      std::min(up[0], up[2]) > 1 && !packing["spared_architectures"].lists(context.model.layout().architecture);
  if (packing["groups_if_transposed"] && is_transposed != true ? is_transposed.has_value() : !is_at_risk) return;
  throw Error(code::kUnsupported,
              cat(context.config.label(), " does not say in which order ", trainer["name"].text(),
                  " saved the experts of ", layer.name, ", and the wrong one would scramble them, in PEFT too. Set \"",
                  kExpertOrderField, "\" in it to \"", kGrouped, "\" if ", packing["when_grouped"].text(),
                  ", and to \"", kRankMajor, "\" otherwise."));
}

void regroup(Layer& layer) {
  const Tensor& up = *layer.get(kUp);
  const Shape strides = strides_of(up);
  layer.put(kPeftUp, strided(up, up.shape(), {up.shape()[2] * strides[0], strides[1], strides[0]}));
}

std::optional<bool> is_transposed_by_shape(const Layer& layer, const ModelTargets& model) {
  const Target* target = model.weight(layer.name);
  const int64_t rows = layer.get(kUp)->shape()[1];
  const int64_t columns = layer.get(kDown)->shape()[2];
  if (target == nullptr || target->shape.axes.size() != 3 || rows == columns) return std::nullopt;
  const Shape wanted(target->shape.axes.begin() + 1, target->shape.axes.end());
  if (wanted == Shape{rows, columns}) return false;
  return wanted == Shape{columns, rows} ? std::optional(true) : std::nullopt;
}

// Up to 0.18 PEFT adds the transpose to the slice that transformers holds; since, only in flagged modules.
bool is_transposed_by_release(const Layer& layer, const PeftContext& context) {
  const ModelLayout& layout = context.model.layout();
  const Release release = context.config.release();
  const bool is_early = release.number < Version{0, 19, 0};
  const bool is_between_releases =
      is_early && release.is_development && release.number > Version{0, 18, 0} && !layout.flags_experts;
  const auto lacks_type = [](const ModelView& view) { return view.model_type().empty(); };
  const bool is_unknown_model =
      !is_early && layout.is_generic && std::ranges::all_of(context.model.views(), lacks_type);
  if (!is_between_releases && !is_unknown_model)
    return (is_early || layout.flags_experts) != layout.has_transposed_experts;
  throw Error(code::kUnsupported,
              cat(context.config.label(), ": the experts of ", layer.name, " are square and ",
                  is_unknown_model ? "the model's kind is unknown" : "a development build of PEFT saved it",
                  ", so nothing tells whether the change is transposed. ",
                  is_unknown_model ? "Merge into its folder, or merge it" : "Merge it",
                  " with the build of PEFT that trained it."));
}

// Gives each expert its own columns of B, and turns B·A the way of the expert's slice. B·A is the change of a slice, or
// its transpose. One adapter does it one way, so any oblong stack tells.
void arrange(const std::vector<Layer*>& stacks, const PeftContext& context) {
  const ModelTargets& model = context.model;
  if (std::ranges::none_of(stacks, [&](const Layer* layer) { return model.weight(layer->name); })) return;
  std::optional<bool> is_transposed;
  for (const Layer* layer : stacks) {
    if (const auto verdict = is_transposed_by_shape(*layer, model))
      is_transposed = is_transposed.value_or(true) && *verdict;
  }
  const std::optional<Row> trainer = context.adapter.trainers.first_with("expert_packing");
  const std::string record = trainer ? (*trainer)["expert_packing"]["record"].text() : "";
  Names orders;
  for (const Layer* layer : stacks) orders.push_back(recorded_order(*layer, context.config.fields, record));
  for (size_t index = 0; index < stacks.size(); ++index) {
    if (orders[index] == kGrouped) regroup(*stacks[index]);
    if (orders[index].empty() && trainer) check_cannot_be_grouped(*stacks[index], *trainer, is_transposed, context);
  }
  if (!is_transposed) {
    const bool goes_by_order = trainer && (*trainer)["expert_packing"]["groups_if_transposed"];
    is_transposed = goes_by_order ? is_among(kGrouped, orders) : is_transposed_by_release(*stacks.front(), context);
  }
  for (Layer* layer : stacks) {
    if (*is_transposed) layer->transpose_product();
  }
}

}  // namespace

void check_stacked_factors(const Layers& layers, const PeftContext& context) {
  const ModelLayout& layout = context.model.layout();
  if (!layout.is_generic && !layout.has_transposed_experts) return;
  for (const Layer& layer : layers) {
    if (!layer.stack_pair() || context.model.weight(layer.name) == nullptr) continue;
    throw Error(code::kUnsupported, cat(context.adapter.weights.path, ": the factors of ", layer.name,
                                        " have an axis of experts, and in this model nothing tells how their rows lie "
                                        "in the stored experts. Merge it with the program that trained it."));
  }
}

void resolve_parameters(Layers& layers, const PeftContext& context) {
  const Names targeted = context.config.fields.names("target_parameters");
  ByName<std::vector<Layer*>> wrappers;
  for (Layer& layer : layers) {
    if (layer.matrix_pair()) wrappers.add(layer.name).push_back(&layer);
  }
  std::vector<Layer*> stacks;
  for (auto& [name, nested] : wrappers) {
    std::ranges::stable_sort(nested, std::greater(), &Layer::depth);
    const Names parameters = parameters_of(*nested.front(), nested.size(), targeted, context);
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (bind_to_parameter(*nested[index], parameters[index], context)) stacks.push_back(nested[index]);
    }
  }
  arrange(stacks, context);
}

}  // namespace lorabake::trainers
