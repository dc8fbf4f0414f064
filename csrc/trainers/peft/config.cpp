#include "trainers/peft/config.h"

#include <cmath>

#include "trainers/peft/mergeable.h"

namespace lorabake::trainers {
namespace {

std::string alpha_field_in(const Fields& fields, const Algorithm& algorithm) {
  const std::string& name = algorithm.row["alpha_field"].text();
  if (fields.has(name) || (!fields.has("alpha") && !fields.has("lora_alpha"))) return name;
  throw fields.invalid(name, cat("the alpha of a ", algorithm.peft_type, " adapter"));
}

ModulePatterns patterns_of(const Fields& section, PatternBudget& budget) {
  Names patterns;
  for (const Member& entry : section.all()) patterns.push_back(entry.key);
  return {std::move(patterns), section.label(), budget};
}

}  // namespace

PeftConfig::PeftConfig(Fields given, PatternBudget& patterns, const Names& harmless_fields)
    : fields(std::move(given)),
      budget(patterns),
      algorithm(mergeable_algorithm(fields, harmless_fields)),
      alpha_field(alpha_field_in(fields, algorithm)),
      rank_patterns_(patterns_of(fields.section("rank_pattern"), patterns)),
      alpha_patterns_(patterns_of(fields.section("alpha_pattern"), patterns)) {}

Release PeftConfig::release() const {
  const std::string& version = fields.text("peft_version");
  if (version.empty()) return {};
  const Match match = pattern(R"((\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(\.?dev)?)").match(version);
  if (!match) throw fields.invalid("peft_version", "a version, such as \"0.22.0\"");
  const auto number = [&](size_t group) { return std::stoi(cat("0", match[group])); };
  return {{number(1), number(2), number(3)}, !match[4].empty()};
}

Names PeftConfig::saved_modules() const {
  Names names = fields.names("modules_to_save");
  // PEFT saves these tasks' heads, whether that field names them or not.
  const std::string& task = fields.text("task_type");
  if (is_among(task, {"SEQ_CLS", "TOKEN_CLS"})) append(names, {"classifier", "score"});
  if (task == "QUESTION_ANS") names.emplace_back("qa_outputs");
  return names;
}

bool PeftConfig::saves_biases() const { return fields["bias"].is_truthy() && fields["bias"].text() != "none"; }

int64_t PeftConfig::rank_for(const std::string& path, int64_t missing) const {
  const std::string* own = rank_patterns_.first_match(path);
  return own != nullptr ? fields.section("rank_pattern").count(*own) : fields.count("r", missing);
}

double PeftConfig::scale_for(const std::string& path, int64_t rank) const {
  const std::string* own = alpha_patterns_.first_match(path);
  const double alpha =
      own != nullptr ? fields.section("alpha_pattern").number(*own) : fields.number(alpha_field, kDefaultAlpha);
  return alpha / (fields.is_on("use_rslora") ? std::sqrt(rank) : static_cast<double>(rank));
}

double PeftConfig::scale_of(const Layer& layer, const std::string& path, bool is_rank_optional) const {
  if (const Algorithm* own = layer.algorithm(); own != &algorithm) {
    throw fields.disagreement(cat("is for ", algorithm.peft_type, ", but ", layer.name, " is a ", own->peft_type));
  }
  const std::optional<int64_t> own_rank = layer.rank();
  const int64_t rank = rank_for(path, is_rank_optional && own_rank > 0 ? own_rank.value_or(0) : kDefaultRank);
  if (own_rank && own_rank != rank) {
    throw fields.disagreement(
        text("gives ", layer.name, " the rank ", rank, ", but its factors have rank ", *own_rank));
  }
  if (fields.is_on("use_dora") && !layer.has(kMagnitude) && !layer.has("dora_scale")) {
    throw fields.disagreement(cat("sets use_dora, but ", layer.name, " has no lora_magnitude_vector"));
  }
  return scale_for(path, rank);
}

}  // namespace lorabake::trainers
