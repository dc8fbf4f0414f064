// A user's description of a model that the tables do not know: renames, packed modules and rotary row orders.
#pragma once

#include "families/model_layout.h"
#include "families/packed.h"

namespace lorabake::families {

struct NameMap {
  enum class Where : uint8_t { kSubstring, kPrefix, kSuffix };  // in the order that they run

  struct Rename {
    Where where;
    std::string old;
    std::optional<std::string> replacement;  // nothing leaves the tensor without a new name
  };

  std::string label;
  std::vector<Rename> renames;
  Packings packings;
  ByName<int64_t> rope_heads;

  // The adapter's name for a tensor of the model; empty if a rule drops it.
  std::string rename(std::string name) const;
  Error invalid(const std::string& problem) const;
};

NameMap read_name_map(const Value& document, const std::string& label);
// Adds the map's names to the layout of these models.
void add_mapped_names(ModelLayout& layout, const NameMap& map, const Views& views, const Hints& hints);

}  // namespace lorabake::families
