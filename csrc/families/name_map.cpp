#include "families/name_map.h"

#include <set>

#include "base/cancellation.h"
#include "families/direct.h"
#include "families/language/orders.h"
#include "formats/json_text.h"

namespace lorabake::families {
namespace {

using NameSet = std::set<std::string>;

bool is_in_module(const std::string& name, const std::string& module) {
  return ends_with_any("." + name, {cat(".", module, ".weight"), cat(".", module, ".bias")});
}

NameSet tensors_under(const TargetPtr& target) {
  NameSet tensors;
  for (const Placement& placement : target->placements) tensors.insert(placement.tensor);
  return tensors;
}

// Each tensor that the model's own table reorders, with the name under which it does.
ByName<std::string> reordered_tensors(const Component& component) {
  ByName<std::string> reordered;
  for (const Target& target : component.targets) {
    for (const Placement& placement : target.placements) {
      if (placement.rows.order || placement.columns.order) reordered.add(placement.tensor, target.names.front());
    }
  }
  return reordered;
}

TargetPtr in_adapter_order(const NameMap& map, const std::string& name, const TargetPtr& target,
                           const ByName<std::string>& reordered) {
  for (const auto& [module, heads] : map.rope_heads) {
    if (!is_in_module(name, module)) continue;
    try {
      return take_rows(target, inverse(rope_order(axes_of(target) == 0 ? 0 : shape_of(target)[0], heads)));
    } catch (const SizeError& error) {
      throw map.invalid(text("gives ", heads, " rope_heads for ", name, ", but ", error.what()));
    }
  }
  if (!reordered.contains(name)) return target;
  return refused(target, cat("the name map takes it from ", name, ", whose rows the converter has reordered. Rename ",
                             reordered.get(name), " instead, or give rope_heads"));
}

Parameters renamed_parameters(const Parameters& parameters, const NameMap& map, const NameSet& stored,
                              const ByName<std::string>& reordered) {
  ByName<std::string> new_names;
  ByName<std::string> sources;  // of the names that stored tensors come to have
  for (const auto& [name, target] : parameters) {
    cancellation_point();
    if (new_names.add(name, map.rename(name)) == name && stored.contains(name)) sources.add(name, name);
  }
  Parameters renamed;
  // Stored tensors first: their new names must be unique, while a second spelling just gives way.
  for (const bool is_stored : {true, false}) {
    for (const auto& [name, target] : parameters) {
      const std::string given = new_names.get(name);
      if (is_stored != stored.contains(name) || given.empty() || given == name) continue;
      if (is_stored && sources.add(given, name) != name) {
        throw map.invalid(cat("gives the name ", given, " to both ", sources.get(given), " and ", name));
      }
      // A name that the tables have for this very tensor stays, with the row order that they know.
      const bool is_kept = new_names.get(given) == given;
      if (!is_kept || (is_stored && tensors_under(parameters.get(given)) != tensors_under(target))) {
        renamed.add(given, in_adapter_order(map, name, target, reordered));
      }
    }
  }
  return renamed;
}

void extend(Component& component, const NameMap& map, const NameSet& stored, const Hints& hints) {
  Parameters parameters;
  for (const Target& target : component.targets) {
    const TargetPtr shared = std::make_shared<Target>(target);
    for (const std::string& name : target.names) parameters.set(name, shared);
  }
  const Parameters renamed = renamed_parameters(parameters, map, stored, reordered_tensors(component));
  parameters.set_all(renamed);
  // The user's packed modules come before the built-in ones, but after the names that the model itself has.
  const Parameters own = parameters.filtered(
      [&](const std::string& name, const TargetPtr&) { return stored.contains(name) || renamed.contains(name); });
  const Named packed = packed_targets(own, map.packings, {}, hints);
  parameters.set_all(packed);
  for (const auto& [name, target] : packed) {
    if (!own.contains(without_root(name))) parameters.set(without_root(name), target);
  }
  add_aliases(parameters, packed_targets(parameters, map.packings, {}, hints));
  add_aliases(parameters, packed_targets(renamed, usual_packings(), {}, hints));
  component.targets = named_targets(parameters);
}

bool has_module(const Layout& layout, const std::string& module) {
  for (const Component& component : layout.components) {
    for (const Target& target : component.targets) {
      if (std::ranges::any_of(target.names, [&](const std::string& name) { return is_in_module(name, module); }))
        return true;
    }
  }
  return false;
}

std::string example_of(const NameMap& map, const NameSet& stored) {
  for (const std::string& name : stored) {
    if (const std::string given = map.rename(name); !is_among(given, {"", name}))
      return cat("turns ", name, " into ", given);
  }
  return "changes none of them";
}

}  // namespace

void add_mapped_names(ModelLayout& layout, const NameMap& map, const Views& views, const Hints& hints) {
  for (const auto& [module, heads] : map.rope_heads) {
    if (has_module(layout, module)) continue;
    throw map.invalid(
        cat("gives rope_heads for ", quoted_name(module), ", but no module of the model ends in that name"));
  }
  NameSet stored;
  for (const ModelView& view : views) {
    for (const auto& [name, tensor] : view.tensors) stored.insert(name);
  }
  for (Component& component : layout.components) extend(component, map, stored, hints);
  layout.mismatch_advice = Warning(cat(
      "A name map's rules go from the model's tensor names to the adapter's. This one ", example_of(map, stored), "."));
}

}  // namespace lorabake::families
