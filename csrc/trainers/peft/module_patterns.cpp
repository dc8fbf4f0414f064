#include "trainers/peft/module_patterns.h"

#include "base/cancellation.h"
#include "base/limits.h"
#include "base/phrases.h"
#include "formats/json_text.h"

namespace lorabake::trainers {

ModulePatterns::ModulePatterns(Names patterns, std::string label, PatternBudget& budget)
    : patterns_(std::move(patterns)), label_(std::move(label)), budget_(budget) {
  int64_t length = 0;
  for (const std::string& pattern : patterns_) length += std::ssize(pattern);
  if (std::ssize(patterns_) > limit::kPatterns || length > limit::kPatternsLength) {
    throw Error(code::kInvalidConfig, cat(label_, " is over the limit of ", grouped(limit::kPatterns),
                                          " patterns, or of ", grouped(limit::kPatternsLength), " characters in all."));
  }
  for (size_t position = 0; position < patterns_.size(); ++position) {
    if (std::ssize(patterns_[position]) > limit::kPatternLength) {
      throw refusal(position, PatternError(cat("is longer than ", grouped(limit::kPatternLength), " characters")));
    }
    if (!add_if_plain(position)) expressions_.emplace_back(position, std::nullopt);
  }
}

bool ModulePatterns::add_if_plain(size_t position) {
  const std::string& given = patterns_[position];
  const Match plain = pattern(R"((\^?)((?:[A-Za-z0-9_.-]|\\[.-])+)\$?)").fullmatch(given);
  if (!plain) return false;
  std::string path;
  Wildcards wildcards;
  for (size_t at = 0; at < plain[2].size(); ++at) {
    if (plain[2][at] == '.') wildcards.push_back(path.size());
    path += plain[2][plain[2][at] == '\\' ? ++at : at];
  }
  wildcards_by_length_[path.size()].insert(wildcards);
  plain_paths_.try_emplace({std::move(path), std::move(wildcards), !plain[1].empty()}, position);
  return true;
}

size_t ModulePatterns::first_plain_match(const std::string& path) const {
  constexpr int64_t kStepsOfALookup = 100;
  size_t first = patterns_.size();
  for (size_t start = 0; start <= path.size(); start = std::min(path.find('.', start), path.size()) + 1) {
    const auto kinds = wildcards_by_length_.find(path.size() - start);
    if (kinds == wildcards_by_length_.end()) continue;
    for (const Wildcards& wildcards : kinds->second) {
      budget_.spend(kStepsOfALookup);
      std::string ending = path.substr(start);
      for (const size_t place : wildcards) ending[place] = '.';
      for (const bool is_pinned : {false, start == 0}) {
        const auto found = plain_paths_.find({ending, wildcards, is_pinned});
        if (found != plain_paths_.end()) first = std::min(first, found->second);
      }
    }
  }
  return first;
}

const std::string* ModulePatterns::first_match(const std::string& path) const {
  constexpr int64_t kStepsForEachName = 20'000;  // so that the size of a model alone never exhausts the budget
  constexpr int64_t kStepsOfATry = 20;
  if (patterns_.empty()) return nullptr;
  cancellation_point();
  budget_.steps = std::min(budget_.steps + kStepsForEachName, PatternBudget::kSteps);
  size_t tried = 0;
  try {
    const size_t first_plain = first_plain_match(path);
    for (auto& [position, compiled] : expressions_) {
      if (position > first_plain) break;
      tried = position;
      budget_.spend(kStepsOfATry);
      if (!compiled) compiled.emplace(cat(R"((?:.*\.)?()", patterns_[position], ")$"), &budget_);
      if (compiled->match(path)) return &patterns_[position];
    }
    return first_plain < patterns_.size() ? &patterns_[first_plain] : nullptr;
  } catch (const PatternError& error) {
    throw refusal(tried, error);
  }
}

Error ModulePatterns::refusal(size_t position, const PatternError& error) const {
  return Error(code::kInvalidConfig, cat(label_, ": the pattern ", quoted_name(patterns_[position]), " ", error.what(),
                                         ". Write the modules' names instead."));
}

}  // namespace lorabake::trainers
