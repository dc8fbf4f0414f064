// A PEFT config that has been found mergeable: the scale of each module, and the release that wrote it.
#pragma once

#include <array>

#include "trainers/fields.h"
#include "trainers/modules.h"
#include "trainers/peft/module_patterns.h"

namespace lorabake::trainers {

using Version = std::array<int, 3>;

struct Release {
  Version number = {};  // zeros before 0.18, which first recorded it
  bool is_development = false;
};

class PeftConfig {
 public:
  static constexpr int64_t kDefaultRank = 8;
  static constexpr int kDefaultAlpha = 8;

  // All the configs of one adapter share a budget for their patterns.
  PeftConfig(Fields given, PatternBudget& patterns, const Names& harmless_fields);

  const std::string& label() const { return fields.label(); }
  Release release() const;
  // The endings of the paths of the modules that were trained and saved whole.
  Names saved_modules() const;
  bool saves_biases() const;

  int64_t rank_for(const std::string& path, int64_t missing = kDefaultRank) const;
  double scale_for(const std::string& path, int64_t rank) const;
  // Of a layer that has a scale, once its tensors are seen to be those that the config describes.
  double scale_of(const Layer& layer, const std::string& path, bool is_rank_optional = false) const;

  Fields fields;
  PatternBudget& budget;
  const Algorithm& algorithm;
  std::string alpha_field;

 private:
  ModulePatterns rank_patterns_;
  ModulePatterns alpha_patterns_;
};

}  // namespace lorabake::trainers
