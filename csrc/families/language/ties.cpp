#include "families/language/ties.h"

#include "base/pattern.h"

namespace lorabake::families {
namespace {

struct Vocabulary {
  std::string_view embedding;
  std::string_view head;
  std::string_view trunk_end;  // a layer that only a whole model of this kind has
  const char* refusal = nullptr;
};

constexpr const char* kTiedBias =
    "the bias of its masked-LM head is tied as well, and transformers would lose it once untied";

constexpr Vocabulary kVocabularies[] = {
    {"model.embed_tokens", "lm_head", "model.norm"},
    {"language_model.model.embed_tokens", "language_model.lm_head", "language_model.model.norm"},
    {"model.language_model.embed_tokens", "lm_head", "model.language_model.norm"},
    {"model.text_model.embed_tokens", "lm_head", "model.text_model.norm"},
    {"embed_tokens", "lm_head", "lm_head"},
    {"transformer.wte", "lm_head", "transformer.ln_f"},
    {"wte", "lm_head", "ln_f"},
    {"transformer.word_embeddings", "lm_head", "transformer.ln_f"},
    {"word_embeddings", "lm_head", "ln_f"},
    {"gpt_neox.embed_in", "embed_out", "gpt_neox.final_layer_norm"},
    {"backbone.embeddings", "lm_head", "backbone.norm_f"},
    {"shared", "lm_head", "decoder.final_layer_norm",
     "T5 scales its output only while the head is tied, so a separate head would change every logit"},
    {"model.shared", "lm_head", "model.decoder.layernorm_embedding",
     "its encoder, decoder and head share one table, and untying would separate all three"},
    {"model.decoder.embed_tokens", "lm_head", "model.decoder.final_layer_norm"},
    {"decoder.model.decoder.embed_tokens", "decoder.lm_head", "decoder.model.decoder.layer_norm"},
    {"bert.embeddings.word_embeddings", "cls.predictions.decoder", "cls.predictions.transform.dense", kTiedBias},
    {"roberta.embeddings.word_embeddings", "lm_head.decoder", "lm_head.dense", kTiedBias},
};

// Whether transformers would tie the head to the embedding. `has_head` says that the checkpoint stores one.
bool is_tied_by(const Value& config, bool has_head, bool is_whole_model) {
  constexpr const char* kFlag = "tie_word_embeddings";
  Value::Array stated = {config[kFlag]};
  for (const char* section : kTextConfigs) stated.push_back(config[section][kFlag]);
  std::erase(stated, Value());
  // transformers 4 leaves the flag out of config.json where it is true.
  if (has_head) return config.is_truthy() && std::ranges::all_of(stated, &Value::is_truthy);
  if (!stated.empty() && std::ranges::none_of(stated, &Value::is_truthy)) return false;
  const Value::Array& classes = config["architectures"].items();
  if (classes.empty()) return !stated.empty() || is_whole_model;
  return std::ranges::any_of(classes, [](const Value& name) {
    return ends_with_any(name.text(),
                         {"CausalLM", "LMHeadModel", "ConditionalGeneration", "MaskedLM", "EncoderDecoderModel"});
  });
}

// The tie of a model outside kVocabularies: a token table beside which no other tensor could be the head.
std::vector<Tie> tie_of_unknown_kind(const ModelView& view, Parameters& parameters) {
  constexpr const char* kHead = "lm_head.weight";
  if (!is_tied_by(view.config, false, false) || parameters.contains(kHead)) return {};
  const Pattern& table = pattern(R"((^|\.)((tok|token|word)_embed\w*|embed_tokens|embeddings?|wte)\.weight$)");
  std::string embedding;
  Shape shape;
  for (const auto& [name, target] : parameters) {  // the largest, since a tower may have a small one
    const bool is_larger = embedding.empty() || element_count(shape_of(target)) > element_count(shape);
    if (axes_of(target) == 2 && is_larger && table.search(name))
      std::tie(embedding, shape) = std::tie(name, shape_of(target));
  }
  const auto is_alike = [&](const Parameters::Entry& entry) { return shape_of(entry.second) == shape; };
  if (embedding.empty() || std::ranges::count_if(parameters, is_alike) > 1) return {};
  parameters.add(kHead, whole(kHead, shape));
  const Warning refusal("lorabake does not know what this model calls a separate head");
  return {{view.role, embedding, kHead, refusal.with(remedy::kInWords, "apply the adapter at run time instead")}};
}

void let_tables_grow(Parameters& parameters, const Names& tables) {
  // Models with these have a bias for each token, which would not grow with the tables.
  for (const char* fixed : {"final_logits_bias", "cls.predictions.bias", "lm_head.dense.weight"}) {
    if (parameters.contains(fixed)) return;
  }
  for (const std::string& name : tables) {
    if (TargetPtr* table = parameters.find(name))
      *table = edited(*table, [](Target& copy) { copy.grows = Growth::kRows; });
  }
}

}  // namespace

bool is_vocabulary_sized(std::string_view name) {
  return bool(
      pattern(R"(embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head|^shared\.|predictions\.)").search(name));
}

std::vector<Tie> add_vocabulary(const ModelView& view, Parameters& parameters, const Hints& hints,
                                const std::string& head_module) {
  add_shared_embedding(parameters);
  const auto has_layer = [&](std::string_view name) { return parameters.contains(cat(name, ".weight")); };
  const Vocabulary* found = std::ranges::find_if(kVocabularies, has_layer, &Vocabulary::embedding);
  if (found == std::end(kVocabularies)) return tie_of_unknown_kind(view, parameters);
  const std::string module = head_module.empty() ? std::string(found->head) : head_module;
  Tie tie = {view.role, cat(found->embedding, ".weight"), module + ".weight"};
  bool is_tied = is_tied_by(view.config, has_layer(module), has_layer(found->trunk_end));
  if (is_tied && has_layer(module)) {
    // Some tied checkpoints store a copy. Where it differs, transformers ignores the config and keeps both.
    is_tied = hints.may_reach(R"(emb|head|wte|shared|proj_out|predictions|^output\.)") &&
              same_bytes(*view.tensors.find(tie.embedding), *view.tensors.find(tie.head));
  }
  const TargetPtr embedding = parameters.get(tie.embedding);
  if (is_tied) parameters.add(tie.head, whole(tie.head, shape_of(embedding)));
  // A masked-LM head holds its bias under two names, and a checkpoint stores the first.
  for (const char* head : {"cls.predictions", "lm_head"}) {
    if (TargetPtr bias = parameters.get(cat(head, ".bias")))
      parameters.add(cat(head, ".decoder.bias"), std::move(bias));
  }
  if (view.is_folder && embedding->placements.size() == 1)
    let_tables_grow(parameters, {tie.embedding, tie.head, module + ".bias"});
  if (!is_tied) return {};
  if (found->refusal != nullptr) {
    tie.refusal = Warning(found->refusal);
  } else if (!view.is_folder) {
    tie.refusal = Warning("a separate head needs tie_word_embeddings switched off in config.json")
                      .with(remedy::kInWords, "give the model's folder");
  }
  return {tie};
}

void add_shared_embedding(Parameters& parameters) {
  for (const char* root : {"", "model."}) {
    const TargetPtr shared = parameters.get(cat(root, "shared.weight"));
    const std::string decoder = cat(root, "decoder.");
    if (!shared || !parameters.any_name([&](const std::string& name) { return name.starts_with(decoder); })) continue;
    const TargetPtr one_side =
        refused(shared,
                "the encoder and the decoder share one embedding table, which cannot hold a change to just "
                "one of them. Train the adapter without the embeddings");
    const auto all = std::make_shared<Target>(*shared);
    for (const char* side : {"encoder", "decoder"}) {
      const std::string name = cat(root, side, ".embed_tokens.weight");
      const TargetPtr copy = parameters.get(name);
      if (copy && shape_of(copy) == shape_of(shared)) append(all->placements, copy->placements);
      parameters.set(name, one_side);
    }
    parameters.set(cat(root, "shared.weight"), all);
  }
}

}  // namespace lorabake::families
