#include "families/language/towers.h"

#include <set>

#include "formats/json_text.h"

namespace lorabake::families {
namespace {

// The level after `start` in the names that begin so.
Names levels_after(const ModelView& view, std::string_view start) {
  Names levels;
  for (const auto& [name, tensor] : view.tensors) {
    if (name.starts_with(start)) levels.push_back(split_at(name.substr(start.size()), '.').front());
  }
  return distinct(levels);
}

// Qwen3-VL counts its extra mergers from 0, and GGUF names them after the layers that feed them.
Table deepstack_table(const ModelView& view) {
  Names layers = levels_after(view, "v.deepstack.");
  std::erase_if(layers, [](const std::string& layer) { return !is_number(layer); });
  std::ranges::sort(layers, {}, [](const std::string& layer) { return std::pair(layer.size(), layer); });
  Table table;
  for (size_t index = 0; index < layers.size(); ++index) {
    for (const auto& [stored, trained] : {std::pair("norm", "norm"), {"fc1", "linear_fc1"}, {"fc2", "linear_fc2"}}) {
      table.push_back({{cat("v.deepstack.", layers[index], ".", stored)},
                       {cat("visual.deepstack_merger_list.", std::to_string(index), ".", trained)}});
    }
  }
  return table;
}

}  // namespace

Names projector_types(const ModelView& view) {
  constexpr size_t kLongest = 100;
  Names types;
  for (const auto& [key, value] : view.metadata.members()) {
    if (key.ends_with(".projector_type")) types.push_back(as_python_text(value).substr(0, kLongest));
  }
  return distinct(types);
}

std::vector<Table> tower_tables(const ModelView& view) {
  std::vector<Table> tables;
  for (const std::string& kind : projector_types(view)) {
    if (const std::optional<Row> tower = Row::find("tower", kind)) tables.push_back(table_in(*tower));
  }
  if (!tables.empty()) tables.push_back(deepstack_table(view));
  return tables;
}

Names tower_model_types(const ModelView& view) {
  Names types;
  for (const std::string& kind : projector_types(view)) {
    if (const std::optional<Row> own = Row::find("tower's model types", kind)) append(types, own->names());
  }
  return types;
}

Names dropped_tower_layer(const ModelView& view) {
  if (!is_among("mlp", projector_types(view))) return {};
  const std::string layer = cat(".encoder.layers.", std::to_string(levels_after(view, "v.blk.").size()), ".");
  Names starts;
  for (const std::string& root : Row("language", "LLaVA's roots").names())
    append(starts, combined({"", "model."}, {root + layer}));
  return starts;
}

// In such a file `ffn_down` takes the tower's own width, which `attn_out` gives.
Parameters with_feed_forward_in_order(const Parameters& parameters) {
  Parameters ordered = parameters;
  for (const auto& [name, down] : parameters) {
    if (!name.starts_with("v.") || !name.ends_with("ffn_down.weight") || axes_of(down) != 2) continue;
    const std::string layer = without_suffix(name, "ffn_down.weight");
    const TargetPtr attention = parameters.get(layer + "attn_out.weight");
    if (!attention || column_count(down) != row_count(attention) || row_count(down) == row_count(attention)) continue;
    for (const char* suffix : {"weight", "bias"}) {
      TargetPtr* first = ordered.find(cat(layer, "ffn_up.", suffix));
      TargetPtr* second = ordered.find(cat(layer, "ffn_down.", suffix));
      if (first != nullptr && second != nullptr) std::swap(*first, *second);
    }
  }
  return ordered;
}

}  // namespace lorabake::families
