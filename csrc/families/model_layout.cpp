#include "families/model_layout.h"

namespace lorabake {

Component absent_component(std::string name, std::string role, Names prefixes) {
  std::string flag = absent_flag_of(role);
  return {std::move(name), std::move(role), std::move(prefixes), {}, std::move(flag)};
}

void refuse_changes(Layout& layout, const std::string& role, const ByName<std::string>& reasons) {
  for (Component& component : layout.components) {
    if (component.role != role || reasons.empty()) continue;
    for (Target& target : component.targets) {
      for (const Placement& placement : target.placements) {
        if (target.refusal.empty()) target.refusal = reasons.get(placement.tensor);
      }
    }
  }
}

void let_tables_grow(Layout& layout, const std::string& role, const Names& tables, int64_t rows, bool drops_padding) {
  for (Component& component : layout.components) {
    if (component.role != role) continue;
    for (Target& target : component.targets) {
      if (target.placements.size() != 1 || !is_among(target.placements[0].tensor, tables)) continue;
      Shape axes = target.shape.axes;
      axes.at(0) = rows;
      if (const ModuleShape cut(axes, false); drops_padding && target.placements[0].is_whole(cut)) target.shape = cut;
      if (target.placements[0].is_whole(target.shape)) target.grows = Growth::kRows;
    }
  }
}

void refuse_ties(ModelLayout& layout) {
  for (const Tie& tie : layout.ties) {
    ByName<std::string> reasons;
    for (const std::string& side : {tie.embedding, tie.head}) {
      reasons.set(side,
                  "this model's embedding and output head are one tensor, which cannot be untied in memory. Merge the "
                  "adapter into the model's file with the lorabake command");
    }
    refuse_changes(layout, tie.role, reasons);
  }
}

}  // namespace lorabake
