// A config's regular expressions, matched as PEFT matches them, but in bounded time.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/names.h"
#include "base/pattern.h"

namespace lorabake::trainers {

// Each must match the end of a module's path, from its start or from after a dot. The first one wins.
class ModulePatterns {
 public:
  // All the patterns of one adapter share the budget, which must outlive this.
  ModulePatterns(Names patterns, std::string label, PatternBudget& budget);

  // Null if none matches.
  const std::string* first_match(const std::string& path) const;

 private:
  using Wildcards = std::vector<size_t>;  // the places of a plain path's unescaped dots, which match any character

  bool add_if_plain(size_t position);
  size_t first_plain_match(const std::string& path) const;
  Error refusal(size_t position, const PatternError& error) const;

  Names patterns_;
  std::string label_;
  PatternBudget& budget_;
  // Converters write a pattern of word characters and dots for each of thousands of modules. Those are looked up: by
  // their text, their wildcards, and whether they start with ^.
  std::map<std::tuple<std::string, Wildcards, bool>, size_t> plain_paths_;
  std::map<size_t, std::set<Wildcards>> wildcards_by_length_;
  mutable std::vector<std::pair<size_t, std::optional<Pattern>>> expressions_;  // compiled when first tried
};

}  // namespace lorabake::trainers
