#include "adapter/keys.h"

#include <optional>

namespace lorabake {
namespace {

struct Spelling {
  std::string_view spelling;
  std::string_view suffix;
};

// Each may be followed by PEFT's name for the adapter, and by ".weight". A spelling precedes any that it ends with.
constexpr Spelling kSpellings[] = {
    {".lora_down", "lora_down.weight"},
    {".lora_up", "lora_up.weight"},
    {".lora_A", "lora_down.weight"},
    {".lora_B", "lora_up.weight"},
    {".lora.down", "lora_down.weight"},
    {".lora.up", "lora_up.weight"},
    {"_lora.down", "lora_down.weight"},
    {"_lora.up", "lora_up.weight"},
    {".lora_linear_layer.down", "lora_down.weight"},
    {".lora_linear_layer.up", "lora_up.weight"},
    {".lora_mid", "lora_mid.weight"},
    {".lora_magnitude_vector", "lora_magnitude_vector"},
    {".lora_alpha", "alpha"},
    {".oft_R", "oft_R.weight"},
    {".oft_R.scaled_oft", "scaled_oft"},
    {".oft_blocks.0", "oft_blocks.0"},
    {".a1", "a1.weight"},
    {".a2", "a2.weight"},
    {".b1", "b1.weight"},
    {".b2", "b2.weight"},
    {".q_layer", "q_layer"},
    {".p_layer", "p_layer"},
};

// Suffixes with one spelling, which only the adapter's name may follow.
constexpr std::string_view kSuffixes[] = {
    "alpha", "scale", "lora_embedding_A", "lora_embedding_B", "dora_scale", "magnitude", "hada_w1_a", "hada_w1_b",
    "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2", "lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a",
    "lokr_w2_b", "lokr_t2", "oft_blocks", "rescale", "oft_series_terms", "on_input", "ia3_l", "diff", "diff_b",
    "diff_m", "w_norm", "b_norm", "set_weight", "reshape_weight", "token_rows", "token_indices", "scalar",
    "oft_onetrainer",
    // Known only so that their modules are refused by name.
    "lambda_layer", "bias_indices", "bias_values", "bias_size", "boft_R", "boft_s", "lora_diag"};

std::string_view without(std::string_view name, std::string_view ending) {
  return name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : name;
}

Key make_key(std::string_view module, std::string_view suffix) {
  // Old diffusers files hang the factors on the attention's processor, which no model has as a module.
  constexpr std::string_view kProcessor = ".processor.";
  std::string name(module);
  if (const size_t at = name.find(kProcessor); at != std::string::npos) name.erase(at, kProcessor.size() - 1);
  return {std::move(name), suffix};
}

std::optional<Key> by_spelling(std::string_view stem) {
  for (const auto& [spelling, suffix] : kSpellings) {
    if (stem.ends_with(spelling)) return make_key(without(stem, spelling), suffix);
  }
  return std::nullopt;
}

std::optional<Key> by_suffix(std::string_view stem) {
  const size_t dot = stem.rfind('.');
  if (dot == std::string_view::npos) return std::nullopt;
  for (const std::string_view suffix : kSuffixes) {
    if (stem.substr(dot + 1) == suffix) return make_key(stem.substr(0, dot), suffix);
  }
  return std::nullopt;
}

// PEFT calls an adapter "default" unless told otherwise. After its two factors, any name is recognisable.
std::string_view without_adapter_name(std::string_view stem) {
  const std::string_view parent = stem.substr(0, stem.rfind('.'));
  return parent.ends_with(".lora_A") || parent.ends_with(".lora_B") ? parent : without(stem, ".default");
}

// XLabs writes plain "down" and "up", which are ordinary layer names unless the module says "lora".
std::optional<Key> by_xlabs_spelling(std::string_view stem) {
  const std::string_view module = stem.substr(0, stem.rfind('.'));
  if (module.substr(module.rfind('.') + 1).find("_lora") == std::string_view::npos) return std::nullopt;
  if (stem.ends_with(".down")) return make_key(module, "lora_down.weight");
  if (stem.ends_with(".up")) return make_key(module, "lora_up.weight");
  return std::nullopt;
}

}  // namespace

Key parse_key(std::string_view key) {
  for (const std::string_view ending : {".scale_weight", ".weight_scale", ".weight_scale_inv"}) {
    const Key factor = key.ends_with(ending) ? parse_key(without(key, ending)) : Key{};
    if (!factor.suffix.empty()) return {factor.module, "factor_scale"};
  }
  if (key.ends_with(".bias")) {
    const std::optional<Key> owner = by_spelling(without_adapter_name(without(key, ".bias")));
    return owner && owner->suffix == "lora_up.weight" ? Key{owner->module, "lora_up.bias"} : Key{std::string(key), {}};
  }
  const std::string_view stem = without_adapter_name(without(key, ".weight"));
  if (auto found = by_spelling(stem)) return *found;
  if (auto found = by_xlabs_spelling(stem)) return *found;
  if (auto found = by_suffix(without(key, ".default"))) return *found;
  return {std::string(key), {}};
}

}  // namespace lorabake
