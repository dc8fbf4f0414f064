#include "families/language/rules.h"

#include "base/pattern.h"
#include "families/direct.h"
#include "families/language/builds.h"
#include "families/language/orders.h"

namespace lorabake::families {
namespace {

using RuleIndex = ByName<std::vector<const Rule*>>;

// The most exact rules for a name, with the layer's number and the suffix that they leave out.
struct Applying {
  std::vector<const Rule*> rules;
  std::string layer;
  std::string suffix;

  std::string filled(const std::string& name) const { return replaced(name, "#", layer) + suffix; }
  bool is_bias() const { return suffix == ".bias"; }
};

Applying rules_for(const std::string& name, const RuleIndex& index) {
  std::vector<std::pair<std::string, std::string>> spellings = {{name, ""}};
  if (const Match number = pattern(R"(\.(\d+)\.)").search(name)) {
    spellings.emplace_back(cat(number.before(), ".#.", number.after()), number[1]);
  }
  for (const auto& [spelling, layer] : spellings) {
    for (const char* suffix : {"", ".weight", ".bias"}) {
      const auto* found = spelling.ends_with(suffix) ? index.find(without_suffix(spelling, suffix)) : nullptr;
      if (found != nullptr) return {*found, layer, suffix};
    }
  }
  return {};
}

TargetPtr reordered(const Rule& rule, TargetPtr target, const Sizes& sizes, bool is_bias, bool undoes) {
  if (element_count(shape_of(target)) == 0) return target;  // an empty tensor has any number of rows for free
  const auto order = [&](const std::string& name, int64_t length, int64_t width) {
    const Order forward = named_order(name, sizes, length, width);
    return undoes ? inverse(forward) : forward;
  };
  if (!rule.rows.empty()) target = take_rows(target, order(rule.rows, row_count(target), column_count(target)));
  if (rule.columns.empty() || is_bias) return target;
  return take_columns(target, order(rule.columns, column_count(target), row_count(target)));
}

TargetPtr of_unknown_order(const TargetPtr& target, const SizeError& error) {
  return refused(target, cat("conversion to GGUF reorders it head by head, but ", error.what(),
                             ". Use a file from llama.cpp's converter, or the model's folder with its config.json"));
}

// Null if the tensors do not fit together.
TargetPtr undone(const Rule& rule, const Targets& parts, const Sizes& sizes, bool is_bias) {
  if (std::ranges::count(parts, nullptr) > 0 || (rule.build.empty() && !can_join(parts))) return nullptr;
  TargetPtr target = parts.front();
  try {
    if (!rule.build.empty() || parts.size() > 1)
      target = rule.build.empty() ? concatenate(parts) : named_build(rule.build, parts);
    target = reordered(rule, target, sizes, is_bias, true);
  } catch (const SizeError& error) {
    return of_unknown_order(target, error);
  }
  if (rule.added != 0 && !is_bias) target = add_constant(target, rule.added);
  return rule.refusal.empty() ? target : refused(target, rule.refusal);
}

// One for each of the rule's tensors, or one for them all.
Targets converted(const Rule& rule, TargetPtr target, const Sizes& sizes, bool is_bias) {
  if (!rule.refusal.empty()) return {refused(target, rule.refusal)};
  if (rule.added != 0 && !is_bias) target = add_constant(target, -rule.added);
  try {
    target = reordered(rule, target, sizes, is_bias, false);
    if (rule.tensors.size() == 1) return {target};
    return split(target, named_part_rows(rule.sizes, sizes, row_count(target)));
  } catch (const SizeError& error) {
    return {of_unknown_order(target, error)};
  }
}

// A `*` in the name counts the matrices of a stack.
void set_matrices(Parameters& parameters, const std::string& name, const TargetPtr& target) {
  if (!holds(name, "*")) return parameters.set(name, target);
  if (!can_be_stack(shape_of(target))) return;
  const Targets matrices = unstack(reshaped(target, shape_of(target), true));
  for (size_t index = 0; index < matrices.size(); ++index) {
    parameters.set(replaced(name, "*", std::to_string(index)), matrices[index]);
  }
}

}  // namespace

Table table_in(const Row& entries) {
  Table table;
  for (const Row& entry : entries.items()) {
    const Row rule = entry.items()[1];
    table.push_back({entry.items()[0].names(), rule["names"].names(), rule["rows"].text(), rule["columns"].text(),
                     rule["added"].number(), rule["sizes"].text(), rule["build"].text(), rule["refusal"].text()});
  }
  return table;
}

std::vector<Table> tables_of(const Row& architecture) {
  return {table_in(architecture["table"]), table_in(architecture["other_names"])};
}

Parameters trained_parameters(const Parameters& gguf, const std::vector<Table>& tables, const Sizes& sizes) {
  Parameters trained;
  for (const Table& table : tables) {
    RuleIndex index;
    for (const Rule& rule : table) index.add(rule.tensors.front()).push_back(&rule);
    if (index.empty()) continue;
    Parameters found;
    for (const auto& [name, stored] : gguf) {
      const Applying applying = rules_for(name, index);
      for (const Rule* rule : applying.rules) {
        Targets parts;
        for (const std::string& tensor : rule->tensors) parts.push_back(gguf.get(applying.filled(tensor)));
        const TargetPtr target = undone(*rule, parts, sizes, applying.is_bias());
        for (const std::string& own : target ? rule->names : Names()) set_matrices(found, applying.filled(own), target);
      }
    }
    found.set_all(trained);
    trained = std::move(found);
  }
  return trained;
}

Parameters converted_parameters(const Parameters& trained, const std::vector<Table>& tables, const Sizes& sizes) {
  Parameters gguf;
  for (const Table& table : tables) {
    RuleIndex index;
    for (const Rule& rule : table) {
      for (const std::string& name : rule.build.empty() ? rule.names : Names()) {
        std::vector<const Rule*>& rules = index.add(without_root(name));
        if (rules.empty() || rules.back() != &rule) rules.push_back(&rule);
      }
    }
    if (index.empty()) continue;
    Parameters found;
    for (const auto& [name, target] : trained) {
      const Applying applying = rules_for(name, index);
      for (const Rule* rule : applying.rules) {
        const Targets parts = converted(*rule, target, sizes, applying.is_bias());
        for (size_t part = 0; part < rule->tensors.size(); ++part) {
          found.set(applying.filled(rule->tensors[part]), parts[part % parts.size()]);
        }
      }
    }
    found.set_all(gguf);
    gguf = std::move(found);
  }
  return gguf;
}

}  // namespace lorabake::families
