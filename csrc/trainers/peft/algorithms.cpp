// Algorithms whose tensors cannot be read without the config.

#include <cmath>

#include "base/limits.h"
#include "base/phrases.h"
#include "quant/codec.h"
#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

constexpr const char* kTokenDelta = "trainable_tokens_delta";

std::vector<int64_t> token_indices(const Layer& layer, const PeftConfig& config) {
  const char* name = config.algorithm.peft_type == "TRAINABLE_TOKENS" ? "token_indices" : "trainable_token_indices";
  const Value::Object& by_layer = config.fields[name].members();
  const auto own =
      std::ranges::find_if(by_layer, [path = layer.path()](const Member& entry) { return path.ends_with(entry.key); });
  const Value& given = own != by_layer.end() ? own->value : config.fields[name];
  std::vector<int64_t> indices;
  for (const Value& index : given.items()) indices.push_back(as_index(index).value_or(-1));
  const std::set<int64_t> seen(indices.begin(), indices.end());
  if (given.as<Value::Array>() != nullptr && seen.size() == indices.size() && !seen.contains(-1)) return indices;
  throw config.fields.invalid(name, "the distinct token numbers of " + layer.path());
}

// Adds the token numbers. Despite its name, row j of `trainable_tokens_delta` replaces row indices[j].
void resolve_tokens(Layers& layers, const PeftConfig& config) {
  if (std::ranges::count_if(layers, [](const Layer& layer) { return layer.has(kTokenDelta); }) > limit::kTokenTables) {
    throw Error(code::kInvalidFile, text(config.label(), ": its weights are over the limit of ", limit::kTokenTables,
                                         " tables of tokens."));
  }
  for (Layer& layer : layers) {
    const std::optional<Tensor> rows = layer.pop(kTokenDelta);
    if (!rows) continue;
    const std::vector<int64_t> indices = token_indices(layer, config);
    if (rows->shape().empty() || rows->rows() != std::ssize(indices)) {
      throw config.fields.disagreement(
          text("lists ", indices.size(), " tokens, but ", rows->name(), " is ", shape_text(rows->shape())));
    }
    layer.put("token_rows", *rows);
    layer.put("token_indices", integer_tensor(indices));
  }
}

// Makes a convolution's vector a row or a column. It is saved as [1, n, 1, ...] for either axis.
void resolve_ia3(Layers& layers, const PeftConfig& config) {
  constexpr const char* kField = "feedforward_modules";
  const auto* expression = config.fields[kField].as<std::string>();
  const ModulePatterns patterns(expression != nullptr ? Names{cat("^(?:", *expression, ")")} : Names(), config.label(),
                                config.budget);
  const Names endings = expression != nullptr ? Names() : config.fields.names(kField);
  for (Layer& layer : layers) {
    const Tensor* vector = layer.get("ia3_l");
    if (vector == nullptr || vector->shape().size() <= 2 || vector->elements() != vector->shape()[1]) continue;
    const int64_t length = vector->elements();
    const int64_t step = strides_of(*vector)[1];
    const bool scales_inputs = ends_with_any(layer.path(), endings) || patterns.first_match(layer.path()) != nullptr;
    layer.put("ia3_l", strided(*vector, scales_inputs ? Shape{1, length} : Shape{length, 1}, {step, step}));
  }
}

int64_t series_terms(const PeftConfig& config) {
  constexpr int64_t kDefaultTerms = 5;
  const Fields& fields = config.fields;
  const bool uses_series = !fields.has("use_cayley_neumann") || fields.is_on("use_cayley_neumann");
  if (!fields.has("oft_block_size") || (uses_series && config.release().number < Version{0, 18, 0})) {
    throw Error(code::kUnsupported, fields.label() +
                                        " is from a PEFT before 0.18, whose OFT computed other rotations from the same "
                                        "numbers. Merge it with the release that trained it.");
  }
  return uses_series ? fields.count("num_cayley_neumann_terms", kDefaultTerms) : 0;
}

// Adds the number of series terms, and repeats a shared block for every block of the layer.
void resolve_oft(Layers& layers, const PeftContext& context) {
  const Tensor terms = real_tensor("terms", {static_cast<double>(series_terms(context.config))}, {});
  for (Layer& layer : layers) {
    if (!layer.has("oft_R.weight")) continue;
    layer.put("oft_series_terms", terms);
    const Tensor& triangles = *layer.get("oft_R.weight");
    const Target* target = context.model.weight(layer.name);
    if (!context.config.fields.is_on("block_share") || target == nullptr || triangles.shape().size() != 2 ||
        triangles.rows() != 1)
      continue;
    const int64_t entries = triangles.elements();  // b·(b − 1)/2
    const int64_t block = (1 + static_cast<int64_t>(std::sqrt(1 + 8 * entries))) / 2;
    const int64_t blocks = ModuleShape(target->shape.axes, false).columns / block;
    layer.put("oft_R.weight", strided(triangles, {blocks, entries}, {0, strides_of(triangles)[1]}));
  }
}

}  // namespace

void resolve_algorithms(Layers& layers, const PeftContext& context) {
  resolve_tokens(layers, context.config);
  resolve_ia3(layers, context.config);
  if (context.config.algorithm.peft_type == "OFT") resolve_oft(layers, context);
}

void grow_for_tokens(Layers& layers, const ModelTargets& model) {
  for (Layer& layer : layers) {
    const Target* target = layer.has("token_indices") && !layer.has("weight") ? model.weight(layer.name) : nullptr;
    if (target == nullptr || target->grows != Growth::kRows || target->shape.axes.empty()) continue;
    Shape shape = target->shape.axes;
    std::vector<float> added = read_values(*layer.get("token_indices"));
    std::erase_if(added, [&](double index) { return !(index >= static_cast<double>(shape[0])); });
    if (added.empty()) continue;
    const auto last = static_cast<int64_t>(std::min(std::ranges::max(added), 0x1p40F));
    if (last + 1 != shape[0] + std::ssize(added)) {
      throw Error(code::kShapeMismatch, cat(layer.path(), " has ", grouped(shape[0]),
                                            " rows, and the adapter holds only some of those up to ", grouped(last),
                                            ". Save it with save_embedding_layers=True."));
    }
    shape[0] = last + 1;
    layer.put("reshape_weight", integer_tensor(shape));
  }
}

}  // namespace lorabake::trainers
