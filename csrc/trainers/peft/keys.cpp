// PEFT's keys, without the levels that its wrappers and PyTorch's add to a module's path.

#include "base/cancellation.h"
#include "base/phrases.h"
#include "checks/adapter_scales.h"
#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

constexpr std::string_view kBaseLayer = ".base_layer";

std::string without_levels(const std::string& key, Words unwanted) {
  if (std::ranges::none_of(unwanted, [&](std::string_view level) { return holds(key, level); })) return key;
  Names levels = split_at(key, '.');
  std::erase_if(levels, [&](const std::string& level) { return is_among(level, unwanted); });
  return joined(levels, ".");
}

// The untrained copies that wrappers keep, and what MonteCLoRA and VeLoRA need only in training.
bool is_unused(const std::string& key) {
  const std::string path = key + ".";
  return std::ranges::any_of(
      Words{".original_module.", ".trainable_tokens_original.", ".lora_monteclora_sampler.", ".lora_velora_embed."},
      [&](std::string_view level) { return holds(path, level); });
}

// A state dict that was saved by hand still has the adapter's name after some suffixes.
const Pattern& adapter_name_pattern() {
  Names suffixes;
  for (const Algorithm& algorithm : peft_algorithms()) append(suffixes, algorithm.row["named_suffixes"].names());
  return pattern(cat(R"((\.(?:)", joined(suffixes, "|"), R"())\.(?!(?:weight|bias)$)[^.]+(?=(?:\.weight|\.bias)?$))"));
}

std::string tidied(const std::string& given, const Pattern& adapter_name) {
  std::string key = without_levels(given, {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"});
  if (without_prefix(key, "module.").starts_with(kPeftPrefix)) key = without_prefix(key, "module.");
  while (key.starts_with(kPeftPrefix) && std::string_view(key).substr(kPeftPrefix.size()).starts_with(kPeftPrefix)) {
    key.erase(0, kPeftPrefix.size());
  }
  if (holds(key, ".modules_to_save."))
    key = pattern(R"(\.modules_to_save(?:\.[^.]+(?=\.))?(?=\.))").replace_all(key, "");
  return adapter_name.replace_all(key, "\\1");
}

std::string sign_of_sharding(const Layer& layer) {
  for (const auto& [suffix, part] : layer.parts) {
    if (part.shape().size() != 1) continue;
    if (part.elements() == 0) return part.name() + " is empty";
    if (!pattern(R"(lora_(down|up)\.weight|lora_embedding_[AB]|(hada|lokr)_\w+|oft_R\.weight)").fullmatch(suffix))
      continue;
    return cat(part.name(), " is a flat run of ", grouped(part.elements()), " numbers where a matrix belongs");
  }
  const std::optional<Pair> pair = layer.matrix_pair();
  if (!pair || pair->down.rows() >= pair->up.shape()[1]) return "";
  return text(pair->down.name(), " has ", pair->down.rows(), " rows for the ", pair->up.shape()[1],
              " columns of its lora_B");
}

}  // namespace

Layers read_peft_layers(const std::vector<Tensor>& tensors, const std::string& label) {
  const Pattern& adapter_name = adapter_name_pattern();
  Layers layers;
  std::map<std::pair<std::string, int64_t>, size_t> places;
  for (const Tensor& tensor : tensors) {
    cancellation_point();
    if (is_unused(tensor.name())) continue;
    const std::string wrapped_key = tidied(tensor.name(), adapter_name);
    const std::string key = without_levels(wrapped_key, {"base_layer", "token_adapter"});
    const auto [name, suffix] = split_key(key);
    const std::string wrapped_name = wrapped_key == key ? "" : parse_key(wrapped_key).module;
    int64_t depth = 0;
    for (std::string_view rest = wrapped_name; rest.ends_with(kBaseLayer); rest.remove_suffix(kBaseLayer.size()))
      ++depth;
    const auto [place, is_new] = places.try_emplace({name, depth}, layers.size());
    Layer& layer = is_new ? layers.emplace_back(Layer{.name = name, .depth = depth}) : layers[place->second];
    layer.is_attention_output |= wrapped_name.ends_with(".base_layer.out_proj");
    layer.is_saved_copy |= holds(tensor.name(), ".modules_to_save.");
    if (layer.has(suffix) && !are_equal(*layer.get(suffix), tensor)) {
      throw Error(code::kInvalidFile, cat(label, " holds ", key,
                                          " twice with different values, as a state dict of several adapters does. "
                                          "Save one adapter, with save_pretrained()."));
    }
    layer.parts.set(suffix, tensor.renamed(key));
  }
  return layers;
}

void check_gathered(const Layers& layers, const std::string& label) {
  for (const Layer& layer : layers) {
    const std::string piece = sign_of_sharding(layer);
    if (piece.empty()) continue;
    throw Error(code::kInvalidFile, cat(label, ": ", piece,
                                        ", as when a sharded training run saves without gathering the weights. Save "
                                        "the adapter again from the gathered model."));
  }
}

}  // namespace lorabake::trainers
