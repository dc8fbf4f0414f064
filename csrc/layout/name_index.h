// Finds the target that an adapter's name means.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "layout/layout.h"

namespace lorabake {

// Many trainers write a module's path with underscores for dots. That cannot be undone, since real names hold
// underscores too, so the model's names are flattened instead.
class NameIndex {
 public:
  // Refers to the component, which must stay where it is.
  explicit NameIndex(const Component& component);

  const Component& component() const { return *component_; }

  // The target named `module` plus the first ending that fits, under any prefix; or null. Throws if two targets share
  // that name.
  const Target* find(std::string_view module, std::span<const std::string_view> endings, bool flattened) const;
  bool has_prefix_of(std::string_view module) const;

 private:
  const Component* component_;
  // Both sorted: a hash table's buckets could be chosen by whoever chose the names.
  std::vector<std::pair<std::string_view, const Target*>> exact_;
  std::vector<std::pair<std::string, const Target*>> flattened_;
  std::vector<std::string> flattened_prefixes_;
};

}  // namespace lorabake
