#include "families/language/architecture.h"

namespace lorabake::families {
namespace {

bool has_tensor_with(const ModelView& view, std::string_view part) {
  return view.tensors.any_name([part](const std::string& name) { return holds(name, part); });
}

Value::Object converted_metadata(const Value& fields) {
  const std::string& model_type = fields["model_type"].text();
  const std::string name = architecture_of_type(model_type).name;
  if (name.empty()) return {};
  Value::Object entries = Sizes(fields).known();
  if (fields["num_hidden_layers"].is_truthy()) entries.push_back({"block_count", fields["num_hidden_layers"]});
  for (const auto& [key, variant] : Row("architecture", name)["variants"].entries()) {
    if (variant["model_types"].lists(model_type)) entries.push_back({key, {true}});
  }
  for (Member& entry : entries) entry.key = cat(name, ".", entry.key);
  entries.push_back({kArchitectureKey, {name}});
  return entries;
}

// Without the count of key heads, they would count as many as the query heads.
void require_key_heads(const ModelView& view, const Value& values, const std::string& key, const char* query,
                       const char* keys) {
  const auto is_query = [query](const auto& entry) { return entry.first.ends_with(query); };
  const auto queries = std::ranges::find_if(view.tensors, is_query);
  if (queries == view.tensors.end() || !values[key].is_null()) return;
  const Tensor* found = view.tensors.find(without_suffix(queries->first, query) + keys);
  if (found == nullptr || found->shape() >= queries->second.shape()) return;
  throw Error(code::kInvalidArgument, cat("The model has fewer key heads than query heads, and ", key,
                                          " is missing. Give the whole of its metadata or config."));
}

}  // namespace

Architecture architecture_of_type(const std::string& model_type) {
  const std::optional<Row> found = Row::find("model type", model_type);
  return found ? Architecture{found->items()[0].text(), found->items()[1]}
               : Architecture{"", Row("defaults", "Architecture")};
}

std::optional<Row> architecture_of_gguf(const ModelView& view, const std::string& name) {
  // Ollama imports Qwen3-Next under these names, with its own row orders.
  if (is_among(name, {"qwen35", "qwen35moe"}) && has_tensor_with(view, ".ssm_ba.weight"))
    return Row("architecture", "qwen3next");
  if (name == "gptoss" && has_tensor_with(view, ".ffn_gate_up_exps.")) return Row("language", "fused gpt-oss");
  const std::optional<Row> found = Row::find("architecture", name);
  if (!found) return Row::find("ollama", name);
  for (const auto& [key, variant] : (*found)["variants"].entries()) {
    if (view.metadata.contains(cat(name, ".", key))) return variant;
  }
  return found;
}

bool has_inner_tower(const ModelView& view) {
  return Row::find("inner tower", view.gguf_architecture()) &&
         view.tensors.any_name([](const std::string& name) { return name.starts_with("v.blk."); });
}

Names all_model_types(const Row& architecture) {
  Names types = architecture["model_types"].names();
  for (const auto& [key, variant] : architecture["variants"].entries()) append(types, variant["model_types"].names());
  return types;
}

Value::Object implied_metadata(const ModelView& view) {
  Value::Object own_and_outer = view.text_config().members();  // of two members with one key, the first counts
  append(own_and_outer, view.config.members());
  const Value fields = {std::move(own_and_outer)};
  // The fields are the language model's.
  const bool is_tower =
      view.tensors.any_name([](const std::string& name) { return starts_with_any(name, {"v.", "a."}); });
  Value::Object implied;
  if (!view.metadata.contains(kArchitectureKey) && view.kind() == ModelKind::kLlamaCpp && !is_tower) {
    implied = converted_metadata(fields);
    std::erase_if(implied, [&](const Member& entry) { return view.metadata.contains(entry.key); });
  }
  Value::Object entries = implied;
  append(entries, view.metadata.members());
  const Value metadata = {std::move(entries)};
  if (const std::string heads = cat(metadata[kArchitectureKey].text(), ".", size_key::kHeads);
      metadata.contains(heads)) {
    require_key_heads(view, metadata, heads + "_kv", "attn_q.weight", "attn_k.weight");
  }
  if (fields.contains("num_attention_heads") && !architecture_of_type(fields["model_type"].text()).name.empty()) {
    require_key_heads(view, fields, "num_key_value_heads", "q_proj.weight", "k_proj.weight");
  }
  return implied;
}

}  // namespace lorabake::families
