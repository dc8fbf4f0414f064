#include "layout/name_index.h"

#include <set>

#include "base/error.h"

namespace lorabake {
namespace {

std::string flatten(std::string_view name) {
  std::string result(name);
  std::ranges::replace(result, '.', '_');
  return result;
}

template <class Entry>
const Target* look_up(const std::vector<Entry>& sorted, std::string_view name) {
  const auto found = std::ranges::equal_range(sorted, name, std::less<>(), &Entry::first);
  if (found.empty()) return nullptr;
  if (found.front().second != found.back().second) {
    throw Error(code::kUnsupported, "its name fits more than one of the model's tensors");
  }
  return found.front().second;
}

}  // namespace

NameIndex::NameIndex(const Component& component) : component_(&component) {
  for (const Target& target : component.targets) {
    for (const std::string& name : target.names) exact_.emplace_back(name, &target);
  }
  flattened_.reserve(exact_.size());
  for (const auto& [name, target] : exact_) flattened_.emplace_back(flatten(name), target);
  std::ranges::sort(exact_);
  std::ranges::sort(flattened_);
  std::set<std::string> seen;  // many prefixes can flatten to one, and each repeat would cost a search for every key
  for (const std::string& prefix : component.prefixes) {
    if (const auto [flattened, is_new] = seen.insert(flatten(prefix)); is_new)
      flattened_prefixes_.push_back(*flattened);
  }
}

const Target* NameIndex::find(std::string_view module, std::span<const std::string_view> endings,
                              bool flattened) const {
  for (const std::string_view ending : endings) {
    std::string name = std::string(module).append(ending);
    if (flattened) name = flatten(name);
    for (const std::string& prefix : flattened ? flattened_prefixes_ : component_->prefixes) {
      if (!name.starts_with(prefix)) continue;
      const std::string_view rest = std::string_view(name).substr(prefix.size());
      if (const Target* target = flattened ? look_up(flattened_, rest) : look_up(exact_, rest)) return target;
    }
  }
  return nullptr;
}

bool NameIndex::has_prefix_of(std::string_view module) const {
  const std::string name = flatten(module);
  return std::ranges::any_of(flattened_prefixes_, [&](const std::string& prefix) { return name.starts_with(prefix); });
}

}  // namespace lorabake
