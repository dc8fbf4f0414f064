#include "families/language/gguf_model.h"

#include "families/direct.h"
#include "families/language/architecture.h"
#include "families/language/loading.h"
#include "families/language/spellings.h"
#include "families/language/ties.h"
#include "families/language/towers.h"
#include "families/packed.h"

namespace lorabake::families {
namespace {

Warning rescaled_advice(const std::string& name, const Row& what_it_does) {
  return Warning(cat("The weights of the architecture '", name, "' are not those that were trained: the converter ",
                     what_it_does.text()))
      .with(remedy::kInWords, "merge into the model's safetensors folder and convert that");
}

Warning unknown_conversion(const std::string& subject) {
  return Warning(cat("lorabake does not know how the converter arranges the weights of ", subject,
                     ", and a wrong row order would spoil the model without an error"))
      .with(remedy::kInWords, "use an adapter in llama.cpp's GGUF format")
      .with(remedy::kInWords, "merge into the model's safetensors folder")
      .with(remedy::kNameMap);
}

Value head_config(const ModelView& view) {
  Value::Object config;
  for (const auto& [field, key] : {std::pair("num_attention_heads", "head_count"),
                                   {"num_key_value_heads", "head_count_kv"},
                                   {"head_dim", "key_length"},
                                   {"v_head_dim", "value_length"}}) {
    config.push_back({field, view.metadata[cat(view.gguf_architecture(), ".attention.", key)]});
  }
  return {std::move(config)};
}

// The file's tensors, and the parts of the fused ones.
Parameters stored_parameters(const ModelView& view, const Hints& hints, bool has_gated_queries) {
  Parameters parameters = own_parameters(view);
  // Linear layers that may have one output. ggml's writer, and so llama-quantize, stores those as vectors.
  for (auto& [name, target] : parameters) {
    if (axes_of(target) == 1 && ends_with_any(name, {"ffn_gate_inp_shexp.weight", "cls.weight", "cls.output.weight"})) {
      target = reshaped(target, {1, shape_of(target)[0]});
    }
  }
  Packings fusions = gguf_fusions();
  if (has_gated_queries) fusions.front().rows_per_input = 2;
  // `attn_qkv` of a linear-attention layer is not made of q, k and v.
  const Parameters attention = parameters.filtered([&](const std::string& name, const TargetPtr&) {
    return !name.ends_with("attn_qkv.weight") || !parameters.contains(replaced(name, "attn_qkv", "attn_gate"));
  });
  Named parts = split_modules(attention, {fusions.front()}, head_config(view), hints);
  fusions.erase(fusions.begin());
  append(parts, split_modules(parameters, fusions, {}, Hints::none()));
  add_aliases(parameters, parts);
  return parameters;
}

Component gguf_component(const ModelView& view, Parameters stored, const Parameters& trained, const Hints& hints) {
  Packings fusions = gguf_fusions();
  std::erase_if(fusions, [&](const Packing& fusion) { return !hints.may_reach(fusion.packed); });
  add_aliases(stored, joined_modules(stored, fusions));
  for (const auto& [name, target] : trained) stored.add(name, target);
  return whole_component(view, stored);
}

// The tables at the size that the adapter saw, where the converter has cut unused rows from their end.
void pad_tables(Parameters& parameters, int64_t rows, const Hints& hints) {
  constexpr int64_t kMostPadding = 64;
  const auto has_the_size = [rows](const Shapes::Entry& key) { return std::ranges::count(key.second, rows) > 0; };
  if (rows == 0 || std::ranges::none_of(hints.shapes(), has_the_size)) return;
  for (const char* name : kTokenTables) {
    TargetPtr* table = parameters.find(name);
    if (table == nullptr || axes_of(*table) != 2 || !Range{rows - kMostPadding, rows}.contains(row_count(*table)))
      continue;
    *table = edited(*table, [rows](Target& copy) { copy.shape = {{rows, copy.shape.columns}, false}; });
  }
}

// The tie of a file that uses its embedding as its head. Adds that head to the parameters.
std::vector<Tie> add_tied_head(const ModelView& view, const std::string& name, Parameters& parameters,
                               const std::optional<Row>& architecture) {
  const std::string causal = name + ".attention.causal";
  const bool has_head = architecture ? bool((*architecture)["has_head"])
                                     : !view.metadata.contains(causal) || view.metadata[causal].is_truthy();
  if (!has_head || parameters.contains(kGgufHead) || !parameters.contains(kGgufEmbedding)) return {};
  parameters.add(kGgufHead, whole(kGgufHead, shape_of(parameters.get(kGgufEmbedding))));
  Tie tie = {view.role, kGgufEmbedding, kGgufHead};
  if (parameters.contains("cls.output.weight")) {
    tie.refusal = Warning("this file has a classifier in place of the output head");
  } else if (!architecture) {
    tie.refusal = Warning("lorabake does not know whether llama.cpp takes a separate output head for " + name);
  } else if (!(*architecture)["can_untie"]) {
    tie.refusal = Warning(cat("llama.cpp always uses the embedding of ", name, " as its output head"));
  }
  return {tie};
}

Parameters before_conversion(const ModelView& view, const std::string& name, const Row& architecture, Parameters stored,
                             const Hints& hints) {
  pad_tables(stored, architecture["padded_vocabulary"].integer(), hints);
  if (!hints.may_reach("kv_b_proj")) {  // latent attention takes two placements a head
    stored = stored.filtered([](const std::string& tensor, const TargetPtr&) { return !holds(tensor, "attn_k_b."); });
  }
  std::vector<Table> tables = tables_of(architecture);
  if (has_inner_tower(view)) append(tables.front(), table_in(Row("inner tower", name)));
  Parameters trained = trained_parameters(stored, tables, Sizes(view.metadata, name));
  add_shared_embedding(trained);
  add_loaded_names_of_types(trained, all_model_types(Row::find("architecture", name).value_or(architecture)));
  add_spellings(trained, {}, hints, architecture["interleaved"].names(), bool(architecture["has_alternating_experts"]));
  return trained;
}

ModelLayout mmproj_layout(const ModelView& view, const Hints& hints) {
  const Parameters stored = stored_parameters(view, hints, false);
  const std::vector<Table> tables = tower_tables(view);
  Parameters trained =
      trained_parameters(with_feed_forward_in_order(stored), tables, Sizes(view.metadata, "clip.vision"));
  add_loaded_names_of_types(trained, tower_model_types(view));
  add_spellings(trained, {}, hints, architecture_of_type("").row["interleaved"].names(), false);
  const Names kinds = projector_types(view);
  const std::string types = kinds.empty() ? "unknown" : joined(kinds, ", ");

  ModelLayout layout;
  layout.family = cat("mmproj (", types, ")");
  layout.architecture = kMmprojArchitecture;
  layout.components.push_back(gguf_component(view, stored, trained, hints));
  if (const Names starts = dropped_tower_layer(view); !starts.empty()) {
    layout.components.push_back(absent_component("the vision tower's last layer", kDroppedRole, wrapped(starts)));
  }
  if (tables.empty()) layout.mismatch_advice = unknown_conversion("an mmproj file of the type " + types);
  return layout;
}

}  // namespace

ModelLayout gguf_layout(const ModelView& view, const std::string& name, const Hints& hints) {
  if (name == kMmprojArchitecture) return mmproj_layout(view, hints);
  const std::optional<Row> rescaled = Row::find("rescaled", name);
  if (rescaled && hints.are_mapped()) throw rescaled_advice(name, *rescaled).as_error(code::kUnsupported);
  const std::optional<Row> found = architecture_of_gguf(view, name);
  const Row row = found.value_or(architecture_of_type("").row);
  Parameters stored = stored_parameters(view, hints, bool(row["has_gated_queries"]));
  if (row["may_store_only_head"] && stored.contains(kGgufHead) && !stored.contains(kGgufEmbedding)) {
    stored.set(kGgufHead,
               refused(stored.get(kGgufHead),
                       "this file has no embedding, so llama.cpp uses the output head as both, and a change would "
                       "reach both. Merge into the model's folder and convert that"));
  }

  ModelLayout layout;
  layout.family = layout.architecture = name;
  layout.ties = add_tied_head(view, name, stored, found);
  const Parameters trained = found ? before_conversion(view, name, row, stored, hints) : Parameters();
  layout.components.push_back(gguf_component(view, std::move(stored), trained, hints));
  for (const auto& [part, starts] : row["dropped"].entries()) {
    layout.components.push_back(absent_component(part, kDroppedRole, wrapped(starts.names())));
  }
  layout.has_transposed_experts = bool(row["has_transposed_experts"]);
  layout.flags_experts = bool(row["flags_experts"]);
  layout.has_converted_conv1d = bool(row["has_conv1d"]);
  if (!found) {
    layout.mismatch_advice =
        rescaled ? rescaled_advice(name, *rescaled) : unknown_conversion(cat("the architecture '", name, "'"));
  }
  return layout;
}

}  // namespace lorabake::families
