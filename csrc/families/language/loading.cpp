#include "families/language/loading.h"

#include <set>

#include "base/pattern.h"
#include "families/language/orders.h"
#include "tables/row.h"

namespace lorabake::families {
namespace {

// A run of whole levels of a name, in which # is any number, and ^ the name's start.
class Levels {
 public:
  explicit Levels(const std::string& key) : pattern_(pattern(expression_for(key))) {
    for (const std::string& piece : split_at(without_prefix(key, "^"), '#')) {
      if (piece.size() > longest_.size()) longest_ = piece;
    }
  }

  Match find_in(const std::string& name) const { return holds(name, longest_) ? pattern_.search(name) : Match(); }

 private:
  static std::string expression_for(const std::string& key) {
    const std::string levels = replaced(replaced(without_prefix(key, "^"), ".", "\\."), "#", "(\\d+)");
    return cat(key.starts_with('^') ? "^" : "(?<![^.])", levels, levels.empty() ? "" : "(?![^.])");
  }

  const Pattern& pattern_;
  std::string longest_;
};

// The name with `levels` in place of the match, whose numbers fill their # in turn.
std::string with_levels(const Match& match, const std::string& levels) {
  std::string middle = without_prefix(levels, "^");
  for (size_t group = 1; holds(middle, "#"); ++group) middle = replaced_once(middle, "#", match[group]);
  Names pieces;
  for (const std::string_view piece : {match.before(), std::string_view(middle), match.after()}) {
    if (!piece.empty()) pieces.push_back(without_suffix(without_prefix(piece, "."), "."));
  }
  return joined(pieces, ".");
}

Targets loaded_matrices(TargetPtr target, const Row& loaded, int64_t count, const Sizes& sizes) {
  if (loaded["transposed"]) target = transpose(target);
  const int64_t rows = row_count(target);
  if (const Row order = loaded["rows"])
    target = take_rows(target, named_order(order.text(), sizes, rows, column_count(target)));
  const Row parts = loaded["sizes"];
  return split(target, parts ? named_part_rows(parts.text(), sizes, rows) : Indices(count, divide(rows, count)));
}

// `count` targets, or one for them all.
Targets load(TargetPtr target, const Row& loaded, int64_t count, const Sizes& sizes) {
  if (loaded["stacked"] && can_be_stack(shape_of(target))) target = reshaped(target, shape_of(target), true);
  if (count == 1 && !loaded["transposed"] && !loaded["rows"]) return {target};
  try {
    if (!is_stack(target)) return loaded_matrices(target, loaded, count, sizes);
    std::vector<Targets> by_expert;
    for (const TargetPtr& expert : unstack(target)) by_expert.push_back(loaded_matrices(expert, loaded, count, sizes));
    Targets parts;
    for (const Targets& part : zipped(by_expert)) parts.push_back(stack(part));
    return parts;
  } catch (const SizeError& error) {
    return {refused(target, cat("transformers rearranges it on loading, but ", error.what(),
                                ". Give the model's folder with its config.json"))};
  }
}

// Several keys are tensors that are joined by rows.
Named after_entry(Named named, const Names& keys, const Row& loaded, const Sizes& sizes) {
  const Levels first(keys.front());
  const Names names = loaded["names"].names();
  Parameters by_name;
  if (keys.size() > 1) by_name.set_all(named);
  Named result;
  result.reserve(named.size());
  for (auto& entry : named) {
    const Match match = first.find_in(entry.first);
    if (!match) {
      result.push_back(std::move(entry));
      continue;
    }
    Targets parts = {entry.second};
    for (size_t other = 1; other < keys.size(); ++other) parts.push_back(by_name.get(with_levels(match, keys[other])));
    if (!can_join(parts)) continue;
    const Targets made = load(parts.size() > 1 ? concatenate(parts) : parts[0], loaded, std::ssize(names), sizes);
    for (size_t part = 0; part < names.size(); ++part) {
      result.emplace_back(with_levels(match, names[part]), made[part % made.size()]);
    }
  }
  return result;
}

// Nothing tells which tensors belong to which config, so each one's table is tried on all names, and on what the tables
// before it made of them. A name that two tensors come to have is given to neither.
void add_names_by(Parameters& parameters, const std::vector<std::pair<std::string, Sizes>>& kinds) {
  Named loaded;
  for (const auto& [kind, sizes] : kinds) {
    const std::optional<Row> renaming = Row::find("renaming", kind);
    if (!renaming) continue;
    Named named = as_named(parameters);
    append(named, loaded);
    for (const Row& entry : renaming->items()) {
      named = after_entry(std::move(named), entry.items()[0].names(), entry.items()[1], sizes);
    }
    const std::set<Parameters::Entry> known(loaded.begin(), loaded.end());
    std::erase_if(named, [&](const auto& one) { return parameters.contains(one.first) || known.contains(one); });
    append(loaded, std::move(named));
  }
  add_aliases(parameters, loaded);
}

// The config, and then those of the model's parts. Only the first of each `model_type` is kept.
void collect_configs(const Value& config, int depth, ByName<const Value*>& found) {
  found.add(config["model_type"].text(), &config);
  for (const Member& field : config.members()) {
    if (depth > 0 && field.value.is_object()) collect_configs(field.value, depth - 1, found);
  }
}

}  // namespace

void add_loaded_names(Parameters& parameters, const Value& config) {
  ByName<const Value*> configs;
  collect_configs(config, 3, configs);
  std::vector<std::pair<std::string, Sizes>> kinds;
  std::set<std::string> seen_classes;
  for (const auto& [model_type, own] : configs) {
    if (Row::find("renaming", model_type)) kinds.emplace_back(model_type, Sizes(*own));
    const Value::Array& classes = (*own)["architectures"].items();
    if (!classes.empty() && seen_classes.insert(classes[0].text()).second)
      kinds.emplace_back(classes[0].text(), Sizes(*own));
  }
  add_names_by(parameters, kinds);
}

void add_loaded_names_of_types(Parameters& parameters, const Names& model_types) {
  std::vector<std::pair<std::string, Sizes>> kinds;
  for (const std::string& model_type : model_types) kinds.emplace_back(model_type, Sizes(Value()));
  add_names_by(parameters, kinds);
}

}  // namespace lorabake::families
