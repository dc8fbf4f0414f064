// Layers that transformers holds as [in, out].

#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

void transpose_change(Layer& layer) {
  if (!layer.has(kMagnitude)) return layer.transpose_product();
  // An embedding's pair means just this: the transposed product, with DoRA's norms down the columns.
  for (const auto& [suffix, spelling] : {std::pair(kDown, "lora_embedding_A"), {kUp, "lora_embedding_B"}}) {
    if (const std::optional<Tensor> factor = layer.pop(suffix)) layer.put(spelling, *factor);
  }
}

}  // namespace

bool is_held_transposed(const Layer& layer, const Target& target, const ModelLayout& layout) {
  if (target.shape.experts != 0) return layout.has_transposed_experts;
  if (!is_among(layer.leaf(), kConv1dLayers) || layout.is_generic) return false;
  return layout.has_converted_conv1d || std::ranges::all_of(target.placements, &Placement::transposed);
}

void orient_saved_weights(Layers& layers, const ModelTargets& model) {
  for (Layer& layer : layers) {
    if (!model.layout().has_transposed_experts && !is_among(layer.leaf(), kConv1dLayers)) continue;
    for (auto& [suffix, tensor] : layer.parts) {
      const size_t axes = tensor.shape().size();
      const Target* target = axes == 2 || axes == 3 ? model.parameter(tensor.name()) : nullptr;
      if (target != nullptr && target->shape.axes.size() == axes &&
          is_held_transposed(layer, *target, model.layout())) {
        tensor = transposed(tensor);
      }
    }
  }
}

// PEFT decides layer by layer and saves one `fan_in_fan_out`, so shapes come first and the flag second.
void orient_factors(const std::vector<Layer*>& layers, const PeftContext& context) {
  const PeftConfig& config = context.config;
  const bool is_flagged = config.fields.is_on("fan_in_fan_out");
  if (is_flagged && config.algorithm.row["needs_orientation"]) {
    throw Error(code::kUnsupported, cat(config.label(), " sets fan_in_fan_out for ", config.algorithm.peft_type,
                                        ", on a model whose family is unknown. Merge into the model's folder, with its "
                                        "config.json, or merge it in PEFT."));
  }
  std::vector<Layer*> squares;
  std::map<std::string, std::set<bool>> by_leaf;  // whether its oblong layers are transposed
  std::set<bool> overall = {is_flagged};
  for (Layer* layer : layers) {
    const std::optional<Pair> pair = layer->matrix_pair();
    const Target* target = pair ? context.model.weight(layer->name) : nullptr;
    if (!pair || target == nullptr) continue;
    const Shape product = {pair->up.rows(), pair->down.shape()[1]};
    const bool is_turned = target->shape.axes != product;
    if (is_turned && target->shape.axes != Shape{product[1], product[0]}) continue;
    if (product[0] == product[1]) {
      squares.push_back(layer);
    } else if (!is_turned || is_flagged || is_among(layer->leaf(), kConv1dLayers)) {
      by_leaf[layer->leaf()].insert(is_turned);
      overall.insert(is_turned);
      if (is_turned) transpose_change(*layer);
    }
  }
  for (Layer* layer : squares) {
    const std::set<bool>& verdicts = by_leaf.contains(layer->leaf()) ? by_leaf[layer->leaf()] : overall;
    if (verdicts.size() > 1) {
      throw Error(
          code::kUnsupported,
          cat(config.label(), ": fan_in_fan_out does not hold for all of this model's layers, and ", layer->name,
              " is square, so nothing tells which way round it is stored. Merge it in PEFT, with merge_and_unload()."));
    }
    if (verdicts.contains(true)) transpose_change(*layer);
  }
}

}  // namespace lorabake::trainers
