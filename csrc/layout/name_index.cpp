#include "layout/name_index.h"

#include "base/error.h"

namespace lorabake {
namespace {

std::string flatten(std::string_view name) {
  std::string result(name);
  std::ranges::replace(result, '.', '_');
  return result;
}

}  // namespace

NameIndex::NameIndex(const Component& component) : component_(&component) {
  const auto enter = [](Names& names, std::string name, const Target& target) {
    const auto [entry, is_new] = names.emplace(std::move(name), &target);
    if (!is_new && entry->second != &target) entry->second = nullptr;
  };
  for (const Target& target : component.targets) {
    for (const std::string& name : target.names) {
      enter(exact_, name, target);
      enter(flattened_, flatten(name), target);
    }
  }
  for (const std::string& prefix : component.prefixes) flattened_prefixes_.push_back(flatten(prefix));
}

const Target* NameIndex::find(std::string_view module, std::span<const std::string_view> endings,
                              bool flattened) const {
  const Names& names = flattened ? flattened_ : exact_;
  for (const std::string_view ending : endings) {
    std::string name = std::string(module).append(ending);
    if (flattened) name = flatten(name);
    for (const std::string& prefix : flattened ? flattened_prefixes_ : component_->prefixes) {
      const auto found = name.starts_with(prefix) ? names.find(name.substr(prefix.size())) : names.end();
      if (found == names.end()) continue;
      if (found->second == nullptr)
        throw Error(code::kUnsupported, "its name fits more than one of the model's tensors");
      return found->second;
    }
  }
  return nullptr;
}

bool NameIndex::has_prefix_of(std::string_view module) const {
  const std::string name = flatten(module);
  return std::ranges::any_of(flattened_prefixes_, [&](const std::string& prefix) { return name.starts_with(prefix); });
}

}  // namespace lorabake
