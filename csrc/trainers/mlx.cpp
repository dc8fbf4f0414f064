#include "trainers/mlx.h"

#include "base/pattern.h"
#include "base/text.h"
#include "trainers/fields.h"
#include "trainers/mlx_weights.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

bool is_mlx_embedding(const Layer& layer, const Shape& product, const Target* target) {
  if (pattern(R"(embed_tokens|embed_in|\w*embeddings?|wte|wpe)").fullmatch(layer.leaf())) return true;
  return target != nullptr && product[0] != product[1] && holds(layer.leaf(), "emb") && target->shape.axes == product;
}

// Gives a pair PEFT's names and orientation. Half a pair is left as it is, for binding to report.
void respell_pair(Layer& layer, const Names& factor_names, const ModelTargets& model) {
  if (!layer.has(factor_names[0]) || !layer.has(factor_names[1])) return;
  Tensor down = *layer.get(factor_names[0]);
  Tensor up = *layer.get(factor_names[1]);
  const size_t axes = down.shape().size();
  if (axes < 2 || axes != up.shape().size()) return;
  for (const std::string& name : factor_names) layer.pop(name);
  // Experts are [E, r, in] and [E, out, r] already.
  if (axes == 2 && is_mlx_embedding(layer, {down.rows(), up.shape()[1]}, model.weight(layer.name))) {
    std::swap(down, up);  // [vocabulary, r] and [r, dim]
  } else if (axes == 2) {
    down = transposed(down);  // [in, r] and [r, out]
    up = transposed(up);
  }
  layer.put(kPeftDown, down);
  layer.put(kPeftUp, up);
  if (const std::optional<Tensor> magnitude = layer.pop("m"))
    layer.put(kMagnitude, *magnitude);  // by row, in an embedding too
}

double mlx_scale(const Fields& fields, const Layer& layer, int64_t rank, const std::optional<Row>& with_own_scales) {
  constexpr double kDefaultScale = 20;
  const Fields& parameters = fields.section("lora_parameters");
  if (parameters.all().empty()) {
    throw fields.invalid("lora_parameters", "an object that holds the rank and the scale that it was trained with");
  }
  int64_t stated_rank = parameters.count("rank", rank);
  std::optional<double> own_scale;
  if (with_own_scales) {
    const Fields& ranks = fields.section((*with_own_scales)["module_ranks"].text());
    const Fields& scales = fields.section((*with_own_scales)["module_scales"].text());
    if (!ranks.all().empty() || !scales.all().empty()) {
      stated_rank = ranks.count(layer.name);
      own_scale = scales.number(layer.name);
    }
  }
  if (stated_rank != rank) {
    throw fields.disagreement(
        text("gives ", layer.name, " the rank ", stated_rank, ", but its factors have rank ", rank));
  }
  if (own_scale) return *own_scale;
  // Releases that write `fine_tune_type` ignore an alpha; of the earlier ones, some do and some do not.
  if (!fields.has("fine_tune_type") && parameters.number("alpha", rank) != static_cast<double>(rank)) {
    throw Error(
        code::kUnsupported,
        parameters.label() +
            " has both scale and alpha, and does not show whether its release of MLX-LM multiplied scale by alpha / "
            "rank. If LoRALinear does so in that release, multiply \"scale\" by it. Then remove \"alpha\".");
  }
  return parameters.number("scale", kDefaultScale);
}

std::string fine_tune_type(const Fields& fields) {
  const std::string& given = fields.text("fine_tune_type");
  std::string kind = given.empty() ? "lora" : lower_case(pattern(R"(^\s+|\s+$)").replace_all(given, ""));
  if (!is_among(kind, {"lora", "dora", "full"})) throw fields.invalid("fine_tune_type", R"("lora", "dora" or "full")");
  return kind;
}

}  // namespace

Layers mlx_layers(const OpenedAdapter& adapter, const ModelTargets& model) {
  ByName<Layer> by_name;
  for (const Tensor& tensor : adapter.weights.tensors) {
    const std::string name = parent_level(tensor.name());
    by_name.add(name, {name}).parts.set(last_level(tensor.name()), tensor);
  }
  const std::optional<Row> trainer = adapter.trainers.first_with("factor_names");
  const Names factor_names = trainer ? (*trainer)["factor_names"].names() : Names{"lora_a", "lora_b"};
  for (auto& [name, layer] : by_name) respell_pair(layer, factor_names, model);
  Layers layers;
  for (const auto& [name, layer] : by_name) {
    // Where an adapted layer keeps the layer itself.
    const bool is_wrapped =
        is_among(layer.leaf(), {"linear", "embedding", "original_layer"}) && layer.algorithm() == nullptr;
    const Layer* outer = is_wrapped ? by_name.find(parent_level(name)) : nullptr;
    layers.push_back(layer);
    if (outer != nullptr && outer->algorithm() != nullptr) layers.back().rename(outer->name);
  }
  return layers;
}

ResolvedAdapter resolve_mlx(const OpenedAdapter& adapter, const ModelTargets& model) {
  const Fields fields(adapter.config_path(), adapter.config);
  const std::string kind = fine_tune_type(fields);
  for (const Tensor& tensor : adapter.weights.tensors) {
    const auto [module, suffix] = parse_key(tensor.name());
    if (!suffix.empty() && !states_scale(suffix))
      throw fields.disagreement(cat("is MLX's, which has no tensor like ", module, ".", suffix));
  }
  Layers layers = mlx_layers(adapter, model);
  check_not_folded(model, adapter.path);
  restore_whole_weights(layers, model, adapter.path);
  const bool is_dora = kind == "dora" || fields["use_dora"].is_truthy();  // early releases had that switch
  const std::optional<Row> with_own_scales = adapter.trainers.first_with("module_scales");
  for (Layer& layer : layers) {
    const Tensor* down = layer.get(kDown);
    if (down == nullptr) continue;
    layer.scale = mlx_scale(fields, layer, down->shape().at(down->shape().size() - 2), with_own_scales);
    if (layer.has(kMagnitude) && !is_dora)
      throw fields.disagreement(cat("is not for DoRA, but the weights hold ", layer.name, ".m"));
    if (kind == "dora" && !layer.has(kMagnitude)) {
      throw Error(code::kIncompleteAdapter,
                  cat(adapter.weights.path, " lacks ", layer.name, ".m, the magnitude that DoRA needs."));
    }
  }
  const auto changes_only = [&](std::string_view embedding, std::string_view head) {
    const auto changes = [&](std::string_view tensor) {
      return std::ranges::any_of(layers, [&](const Layer& layer) { return model.weight_lies_in(layer.name, tensor); });
    };
    return changes(embedding) && !changes(head);
  };
  ResolvedAdapter resolved = {data_of(adapter.name, layers, "adapter_config.json (MLX)")};
  // MLX's tied models have no head: they apply the adapted embedding as a linear layer.
  for (const Tie& tie : model.layout().ties) resolved.keeps_tied |= changes_only(tie.embedding, tie.head);
  if (model.has_own_gguf_head() && changes_only(kGgufEmbedding, kGgufHead)) {
    resolved.warnings.emplace_back(
        adapter.path +
        ": its change goes into the embedding alone, since this GGUF has an output head of its own. If the original "
        "model has tie_word_embeddings, merge into its folder and convert the result.");
  }
  return resolved;
}

std::string why_mlx_needs_model(const OpenedAdapter& adapter, const ResolvedAdapter& resolved) {
  if (names_folded_model(adapter.declared_base))
    return cat("MLX multiplies the weights of ", adapter.declared_base, " by constants");
  // In a tied model, a change to the embedding reaches the head too.
  for (const Tensor& tensor : adapter.weights.tensors) {
    if (holds(tensor.name(), "emb") || holds(tensor.name(), "wte")) return "it changes " + tensor.name();
  }
  for (const Tensor& tensor : resolved.data.tensors) {
    if (split_key(tensor.name()).second != "weight") continue;
    return cat("it holds the whole of ", tensor.name(), ", which MLX keeps in another form in some models");
  }
  return "";
}

}  // namespace lorabake::trainers
