// Regular expressions in Python's syntax, which PEFT's configs and our tables are written in.
//
// std::regex lacks look-behinds, and a stranger's expression can make it run for ever or overflow the stack. Here no
// branch is tried twice at one position, so without look-arounds a search takes at most the expression's length times
// the text's. That rules out back-references. Every character outside ASCII counts as a letter without case.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/pattern_program.h"

namespace lorabake {

// What some strangers' expressions may cost together. Spending more throws a `PatternError`.
struct PatternBudget {
  static constexpr int64_t kSize = patterns::kLargestProgram;
  static constexpr int64_t kSteps = 100'000'000;

  int64_t size = kSize;  // of the expressions, with their repeats written out
  int64_t steps = kSteps;

  void spend(int64_t count);
};

// Refers to the text.
struct Match {
  std::string_view text;
  std::vector<int64_t> bounds;  // two for each group, the whole match first; -1 where a group took no part

  explicit operator bool() const { return !bounds.empty(); }
  std::string_view operator[](size_t group) const;
  std::string_view before() const { return text.substr(0, bounds[0]); }
  std::string_view after() const { return text.substr(bounds[1]); }
  // The replacement, with the groups in place of \1 to \9.
  std::string expand(std::string_view replacement) const;
};

class Pattern {
 public:
  // The budget must outlive it.
  explicit Pattern(std::string_view expression, PatternBudget* budget = nullptr);

  Match match(std::string_view text) const;  // at its start
  Match fullmatch(std::string_view text) const;
  Match search(std::string_view text, size_t from = 0) const;
  // Those that do not overlap, and are not empty.
  std::vector<Match> find_all(std::string_view text) const;
  std::string replace_all(std::string_view text, std::string_view replacement) const;

 private:
  std::shared_ptr<const patterns::Program> program_;
  PatternBudget* budget_;
};

// One of our own expressions, compiled at its first use.
const Pattern& pattern(std::string_view expression);

}  // namespace lorabake
