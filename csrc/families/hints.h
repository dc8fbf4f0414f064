// What adapters' keys and shapes show of their model: its modules' sizes, and which costly targets they can reach.
//
// A module's size shows only in its factors, so this file, alone among the families, knows algorithms' suffixes. An
// algorithm that is missing here merges all the same, but gives no evidence of a family or of a packed part's size.
#pragma once

#include <optional>
#include <set>

#include "models/view.h"

namespace lorabake::families {

// The keys of the adapters that a layout is built for.
class Hints {
 public:
  // Refers to the shapes. With `are_mapped`, a name map stands between the keys and our names.
  explicit Hints(const Shapes& shapes, bool are_mapped = false);
  // Of no adapter.
  static const Hints& none();

  const Shapes& shapes() const { return shapes_; }
  bool are_mapped() const { return are_mapped_; }
  // Whether some key may hold the expression, in which \d stands for a whole number. Without adapters, any may.
  bool may_reach(std::string_view expression) const;
  // The output size of the adapter's module that ends in `module`, if its low-rank pairs agree on one. Otherwise 0.
  int64_t rows(const std::string& module) const;

 private:
  const Shapes& shapes_;
  bool are_mapped_;
  std::set<std::string> kinds_;  // the keys, with 0 for each number
  mutable std::optional<std::map<std::string, int64_t>> rows_;
};

struct ModuleSize {
  int64_t rows = 0;
  int64_t columns = 0;
};

// Of each module that these keys adapt. A size that they do not show is 0.
ByName<ModuleSize> module_sizes(const Shapes& shapes);

}  // namespace lorabake::families
