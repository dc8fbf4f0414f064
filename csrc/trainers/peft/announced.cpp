// Accounts for each tensor of a PEFT adapter.

#include <cmath>

#include "formats/json_text.h"
#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

void check_alpha(const Tensor& tensor, const Layer& layer, int64_t rank, const PeftConfig& config) {
  constexpr double kTolerance = 0.01;  // alpha tensors are often in 16 bits
  const double own = single_number(tensor) / static_cast<double>(rank);
  const double scale = config.scale_for(layer.path(), rank);
  if (std::isfinite(own) && std::abs(own - scale) <= kTolerance * std::max(std::abs(own), std::abs(scale))) return;
  throw Error(code::kInvalidConfig, config.label(), " gives ", layer.path(), " the scale ", scale, ", and the tensor ",
              tensor.name(), " gives it ", own,
              ". Find the alpha that it was trained with. If that is the tensor's, move the config out of the folder. "
              "If it is the config's, save the weights without the alpha tensors.");
}

void check_switched_part(const Tensor& tensor, const std::string& suffix, const PeftConfig& config) {
  for (const auto& [part, field] : config.algorithm.row["switched_parts"].entries()) {
    if (part != suffix) continue;
    if (config.fields.is_on(field.text())) return;
    throw config.fields.disagreement(cat("does not set ", field.text(), ", but the weights hold ", tensor.name()));
  }
  throw config.fields.disagreement(
      cat("is for ", config.algorithm.peft_type, ", which has no tensor like ", tensor.name()));
}

void check_whole_weight(const std::string& key, const Layer& layer, const PeftConfig& config) {
  // PEFT has picked the keys to save by these two words, wherever they stood in a name.
  if (holds(key, "lora_") || (holds(key, "bias") && config.saves_biases())) return;
  // It saves a model's input and output embeddings whenever one is adapted or resized, or on request.
  constexpr auto kTable =
      R"((^|\.)((\w*(emb|lm_head)\w*)(\.\w+){0,2}|wte|w|shared|head|\w+_head|output(_layer|_projection)?|decoder)"
      R"(|proj_out|ff_out|lm_loss|vocab_projector|pred_layer\.proj)\.(weight|bias)$)";
  if (pattern(kTable).search(key)) return;
  throw Error(
      code::kInvalidConfig,
      cat(config.label(), " does not announce ", key,
          ", which would replace the model's own. If it was trained with the adapter, add ", quoted_name(layer.path()),
          " to modules_to_save. If it is a leftover, save the adapter again with save_pretrained()."));
}

}  // namespace

void check_announced(const Layers& layers, const PeftContext& context) {
  const PeftConfig& config = context.config;
  const Names habits = context.adapter.trainers.listed("unannounced");
  const Names saved = combined(config.saved_modules(), {"."});
  const Pattern& own_parts = pattern(config.algorithm.row["parts"].text());
  const auto is_excused = [&](const std::string& key) {
    return std::ranges::any_of(saved, [path = key + "."](const std::string& name) { return holds(path, name); }) ||
           std::ranges::any_of(habits, [&](const std::string& habit) { return bool(pattern(habit).fullmatch(key)); });
  };
  for (const Layer& layer : layers) {
    for (const auto& [suffix, tensor] : layer.parts) {
      if (layer.is_saved_copy || suffix == "factor_scale" || own_parts.fullmatch(suffix) || is_excused(tensor.name()))
        continue;
      if (suffix == "magnitude" && !holds(layer.name, "."))
        continue;  // ai-toolkit's DoRA, whose alpha a config must give
      if (const int64_t rank = layer.rank().value_or(0); suffix == "alpha" && rank != 0) {
        check_alpha(tensor, layer, rank, config);
      } else if (!parse_key(tensor.name()).suffix.empty()) {
        check_switched_part(tensor, suffix, config);
      } else if (is_among(suffix, {"weight", "bias"}) || context.model.parameter(tensor.name()) != nullptr) {
        check_whole_weight(tensor.name(), layer, config);
      }
    }
  }
}

}  // namespace lorabake::trainers
