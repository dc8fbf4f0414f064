#include "trainers/model_targets.h"

namespace lorabake {
namespace {

template <class Kind>
const Kind& empty_one() {
  static const Kind nothing;
  return nothing;
}

}  // namespace

ModelTargets::ModelTargets() : ModelTargets(empty_one<ModelLayout>(), empty_one<Views>()) {}

ModelTargets::ModelTargets(const ModelLayout& layout, const Views& views) : layout_(layout), views_(views) {}

const std::vector<std::map<std::string_view, const Target*>>& ModelTargets::tables() const {
  while (tables_.size() < layout_.components.size()) {
    std::map<std::string_view, const Target*> table;
    for (const Target& target : layout_.components[tables_.size()].targets) {
      for (const std::string& name : target.names) table[name] = &target;
    }
    tables_.push_back(std::move(table));
  }
  return tables_;
}

const Target* ModelTargets::parameter(std::string_view key) const {
  for (size_t component = 0; component < tables().size(); ++component) {
    const auto& table = tables_[component];
    if (table.empty()) continue;
    for (const std::string& prefix : layout_.components[component].prefixes) {
      const auto found = key.starts_with(prefix) ? table.find(key.substr(prefix.size())) : table.end();
      if (found != table.end()) return found->second;
    }
  }
  return nullptr;
}

const Target* ModelTargets::weight(const std::string& module) const {
  const Target* found = parameter(module + ".weight");
  return found != nullptr ? found : parameter(module);
}

bool ModelTargets::weight_lies_in(const std::string& module, std::string_view tensor) const {
  const Target* target = weight(module);
  return target != nullptr && target->lies_in(tensor);
}

Names ModelTargets::names() const {
  Names all;
  for (const auto& table : tables()) {
    for (const auto& [name, target] : table) all.emplace_back(name);
  }
  std::ranges::sort(all);
  return all;
}

bool ModelTargets::has_own_gguf_head() const {
  return std::ranges::any_of(views_,
                             [](const ModelView& view) { return view.is_gguf() && view.tensors.contains(kGgufHead); });
}

}  // namespace lorabake
