// An embedding table that is the output head too.

#include "checks/adapter_scales.h"
#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

std::vector<size_t> layers_in(const Layers& layers, const std::string& tensor, const ModelTargets& model) {
  std::vector<size_t> found;
  for (size_t index = 0; index < layers.size(); ++index) {
    if (model.weight_lies_in(layers[index].name, tensor)) found.push_back(index);
  }
  return found;
}

std::string first_name_of(const std::string& tensor, const Layout& layout) {
  for (const Component& component : layout.components) {
    for (const Target& target : component.targets) {
      if (target.lies_in(tensor) && !target.names.empty()) return target.names.front();
    }
  }
  return tensor;
}

// A layer without tensors for the side that the adapter lacks. Returns its index.
size_t add_side(Layers& layers, size_t other, const std::string& tensor, const Layout& layout) {
  const std::string_view prefix = layers[other].name.starts_with(kPeftPrefix) ? kPeftPrefix : "";
  layers.push_back({cat(prefix, without_suffix(first_name_of(tensor, layout), ".weight"))});
  return layers.size() - 1;
}

void share_part(const Layer& source, Layer& other, const char* suffix) {
  if (source.has(suffix) && !other.has(suffix)) other.put(suffix, *source.get(suffix));
}

bool change_alike(const Layer& embedding, const Layer& head) {
  size_t compared = 0;
  // With `ensure_weight_tying`, the head's factors are the embedding's, transposed and exchanged.
  for (const auto& [own, of_head] : {std::pair<std::string_view, std::string_view>("weight", "weight"),
                                     {"token_rows", "token_rows"},
                                     {"token_indices", "token_indices"},
                                     {"lora_embedding_A", kUp},
                                     {"lora_embedding_B", kDown}}) {
    const Tensor* first = embedding.get(own);
    const Tensor* second = head.get(of_head);
    if (first == nullptr && second == nullptr) continue;
    if (first == nullptr || second == nullptr) return false;
    if (!are_equal(*first, own != of_head && second->shape().size() == 2 ? transposed(*second) : *second)) return false;
    ++compared;
  }
  // Anything else, such as DoRA's magnitudes, acts on one side alone.
  return compared > 0 && embedding.parts.size() == compared &&
         head.parts.size() - size_t{head.has("bias")} == compared && embedding.scale == head.scale;
}

}  // namespace

bool resolve_tie(Layers& layers, const Tie& tie, const PeftContext& context) {
  std::vector<size_t> embeddings = layers_in(layers, tie.embedding, context.model);
  std::vector<size_t> heads = layers_in(layers, tie.head, context.model);
  if ((embeddings.empty() && heads.empty()) || embeddings.size() > 1 || heads.size() > 1) return false;
  if (embeddings.empty()) embeddings = {add_side(layers, heads[0], tie.embedding, context.model.layout())};
  if (heads.empty()) heads = {add_side(layers, embeddings[0], tie.head, context.model.layout())};
  Layer& embedding = layers[embeddings[0]];
  Layer& head = layers[heads[0]];
  // `modules_to_save` trains a copy. Any other saved table is loaded into the one parameter that both sides share.
  const Names saved = context.config.fields.names("modules_to_save");
  for (const auto& [source, other] : {std::pair(&embedding, &head), {&head, &embedding}}) {
    const auto names_it = [path = source->path() + "."](const std::string& name) { return holds(path, name + "."); };
    if (std::ranges::none_of(saved, names_it)) share_part(*source, *other, "weight");
  }
  for (const char* suffix : {"token_rows", "token_indices"}) share_part(embedding, head, suffix);
  if (!change_alike(embedding, head)) return false;
  head.parts = head.parts.filtered([](const std::string& suffix, const Tensor&) { return suffix == "bias"; });
  head.scale.reset();
  return true;
}

Warnings lost_tie_warnings(const Layers& layers, const PeftContext& context) {
  Names with_tokens;
  for (const Layer& layer : layers) {
    if (layer.has("token_rows")) with_tokens.push_back(layer.name);
  }
  const ModelTargets& model = context.model;
  if (with_tokens.size() != 1 || !model.has_own_gguf_head() || !model.weight_lies_in(with_tokens[0], kGgufEmbedding))
    return {};
  return {
      Warning(context.adapter.path +
              ": its trained tokens go into the embedding alone, since this GGUF has an output head of its own. If the "
              "original model has tie_word_embeddings, merge into that model's folder and convert the result.")};
}

}  // namespace lorabake::trainers
