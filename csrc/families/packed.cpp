#include "families/packed.h"

#include <numeric>

#include "base/phrases.h"

namespace lorabake::families {
namespace {

using KnownRows = std::map<size_t, int64_t>;  // by a part's index

Packings packings_in(const Row& table) {
  Packings packings;
  for (const Row& row : table.items()) {
    packings.push_back({row["packed"].text(), row["parts"].names(), row["sizes"].integers(), row["sizes"].text(),
                        row["consumers"].names(), row["consumed_part"].integer()});
  }
  return packings;
}

int64_t sum_of(const Indices& sizes) { return std::accumulate(sizes.begin(), sizes.end(), int64_t{0}); }

// What precedes `module`, with its dot, in the name of each layer that is it or ends with it.
Names parents_of(const Parameters& parameters, const std::string& module) {
  const std::string ending = module + ".weight";
  Names parents;
  for (const auto& [name, target] : parameters) {
    if (!name.ends_with(ending) || axes_of(target) < 2) continue;
    std::string parent = without_suffix(name, ending);
    if (parent.empty() || parent.ends_with('.')) parents.push_back(std::move(parent));
  }
  return parents;
}

// Of one expert, in a stack.
int64_t packed_rows(const TargetPtr& target) {
  return axes_of(target) == 0 ? 0 : shape_of(target)[is_stack(target) ? 1 : 0];
}

// Every part's size, if the known ones and the total leave just one answer. Otherwise none.
Indices solve(const Packing& packing, const KnownRows& known, int64_t total) {
  // The parts of one group have one size.
  const auto group_of = [&](size_t part) {
    return packing.sizes == kAnySizes ? part : packing.sizes == kQkvSizes ? std::min<size_t>(part, 1) : part / 2;
  };
  KnownRows by_group;
  for (const auto& [part, size] : known) by_group[group_of(part)] = size;
  std::set<size_t> unknown_groups;
  int64_t unknown_parts = 0;
  int64_t rest = total;
  for (size_t part = 0; part < packing.parts.size(); ++part) {
    if (by_group.contains(group_of(part))) {
      rest -= by_group[group_of(part)];
    } else {
      unknown_groups.insert(group_of(part));
      ++unknown_parts;
    }
  }
  if (known.empty() || unknown_groups.size() > 1) return {};
  if (unknown_parts > 0) by_group[*unknown_groups.begin()] = rest / unknown_parts;
  Indices sizes;
  for (size_t part = 0; part < packing.parts.size(); ++part) sizes.push_back(by_group[group_of(part)]);
  const auto agrees = [&](const auto& part) { return sizes[part.first] == part.second; };
  if (sum_of(sizes) != total || std::ranges::min(sizes) <= 0 || !std::ranges::all_of(known, agrees)) return {};
  return packing.sizes == kQkvSizes && sizes[0] % sizes[1] != 0 ? Indices() : sizes;
}

// What a config says of attention.
struct Heads {
  explicit Heads(const Value& config)
      : width(config["hidden_size"].number()),
        states_width(config.contains("hidden_size")),
        count(whole_number(config["num_attention_heads"])),
        key_count(config["num_key_value_heads"].is_truthy() ? whole_number(config["num_key_value_heads"]) : count),
        size(config["head_dim"].is_truthy() ? whole_number(config["head_dim"]) : 0),
        are_irregular(config["attn_output_gate"].is_truthy() ||
                      (!config["v_head_dim"].is_null() && config["v_head_dim"] != config["head_dim"])) {}

  // -1 for anything but a positive one.
  static int64_t whole_number(const Value& value) {
    const auto* number = value.as<int64_t>();
    return number != nullptr && *number > 0 && *number < (1 << 30) ? *number : -1;
  }

  std::optional<double> width;
  bool states_width;
  int64_t count;
  int64_t key_count;
  int64_t size;        // 0 if it is not given
  bool are_irregular;  // queries carry a gate, or values have another size than keys
};

// Some parts' rows, from each source in turn: the layers that take a part as input, then the config.
std::vector<KnownRows> model_evidence(const Parameters& parameters, const std::string& parent, const Packing& packing,
                                      const Heads& heads) {
  std::vector<KnownRows> evidence;
  for (const std::string& name : packing.consumers) {
    if (const TargetPtr consumer = parameters.get(cat(parent, name, ".weight"))) {
      evidence.push_back({{packing.consumed_part, column_count(consumer) * packing.rows_per_input}});
    }
  }
  // The width tells the layers that the config describes from those of another tower.
  const int64_t width = column_count(parameters.get(cat(parent, packing.packed, ".weight")));
  const bool is_described =
      packing.sizes == kQkvSizes && (!heads.states_width || heads.width == static_cast<double>(width));
  if (is_described && heads.count > 0 && heads.key_count > 0 && heads.size >= 0) {
    const int64_t size = heads.size > 0 ? heads.size : std::min<int64_t>(width / heads.count, 1 << 30);
    evidence.push_back({{0, heads.count * size}, {1, heads.key_count * size}});
  }
  return evidence;
}

// Each part's rows, or none. The model's evidence comes first, so that another model's adapter fails on shapes.
Indices part_sizes(const Parameters& parameters, const std::string& parent, const Packing& packing, const Heads& heads,
                   const Hints& hints) {
  const int64_t total = packed_rows(parameters.get(cat(parent, packing.packed, ".weight")));
  if (Indices sizes = packing.proportions; !sizes.empty()) {
    const int64_t unit = total / sum_of(sizes);
    for (int64_t& size : sizes) size *= unit;
    return unit > 0 && sum_of(sizes) == total ? sizes : Indices();
  }
  const bool is_regular = packing.sizes != kQkvSizes || !heads.are_irregular;
  for (const KnownRows& known : model_evidence(parameters, parent, packing, heads)) {
    if (Indices sizes = solve(packing, known, total); is_regular && !sizes.empty()) return sizes;
  }
  KnownRows known;
  Indices sizes;
  for (size_t part = 0; part < packing.parts.size(); ++part) {
    const std::string module = parent + packing.parts[part];
    const int64_t rows = hints.rows(module) != 0 ? hints.rows(module) : hints.rows(without_prefix(module, "model."));
    if (rows != 0) sizes.push_back(known[part] = rows);
  }
  if (sizes.size() == packing.parts.size()) return sum_of(sizes) == total ? sizes : Indices();
  return is_regular ? solve(packing, known, total) : Indices();
}

Targets unknown_parts(const TargetPtr& packed, const std::string& parent, const Packing& packing) {
  const std::string reason =
      cat("the model packs ", joined(packing.parts, ", "), " into the ", std::to_string(packed_rows(packed)),
          " rows of ", parent, packing.packed,
          ", and neither it nor the adapter shows how many each has. Give the model's folder with its config.json, or "
          "the parts' \"sizes\" in a name map");
  Targets parts(packing.parts.size(), refused(packed, packing.refusal.empty() ? reason : packing.refusal));
  return parts;
}

}  // namespace

Packings usual_packings() { return packings_in(Row("language", "packings")); }
Packings gguf_fusions() { return packings_in(Row("language", "fusions")); }

Named split_modules(const Parameters& parameters, const Packings& packings, const Value& config, const Hints& hints) {
  const Heads heads(config);
  Named found;
  for (const Packing& packing : packings) {
    for (const std::string& parent : parents_of(parameters, packing.packed)) {
      const TargetPtr weight = parameters.get(cat(parent, packing.packed, ".weight"));
      const Indices sizes = packing.refusal.empty() ? part_sizes(parameters, parent, packing, heads, hints) : Indices();
      for (const char* suffix : {".weight", ".bias"}) {
        const TargetPtr packed = parameters.get(cat(parent, packing.packed, suffix));
        if (!packed || packed_rows(packed) != packed_rows(weight) || is_stack(packed) != is_stack(weight)) continue;
        const Targets parts = sizes.empty() ? unknown_parts(packed, parent, packing) : split(packed, sizes);
        for (size_t part = 0; part < parts.size(); ++part) {
          found.emplace_back(cat(parent, packing.parts[part], suffix), parts[part]);
        }
      }
    }
  }
  return found;
}

Named joined_modules(const Parameters& parameters, const Packings& packings) {
  Named found;
  for (const Packing& packing : packings) {
    for (const std::string& parent : parents_of(parameters, packing.parts.front())) {
      for (const char* suffix : {".weight", ".bias"}) {
        Targets parts;
        for (const std::string& part : packing.parts) parts.push_back(parameters.get(cat(parent, part, suffix)));
        if (can_join(parts)) found.emplace_back(cat(parent, packing.packed, suffix), join(parts));
      }
    }
  }
  return found;
}

Named packed_targets(const Parameters& parameters, const Packings& packings, const Value& config, const Hints& hints) {
  Named claims = split_modules(parameters, packings, config, hints);
  append(claims, joined_modules(parameters, packings));
  std::erase_if(claims, [&](const auto& claim) { return parameters.contains(claim.first); });
  Parameters found;
  add_aliases(found, claims);
  return as_named(found);
}

}  // namespace lorabake::families
