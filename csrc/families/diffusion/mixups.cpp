#include "families/diffusion/mixups.h"

#include "base/paths.h"
#include "base/pattern.h"
#include "base/text.h"
#include "families/diffusion/head_order.h"
#include "families/diffusion/recognition.h"

namespace lorabake::families {
namespace {

// "high" or "low", if the name gives just one.
std::string level_in_name(const std::string& name) {
  const std::string words = lower_case(pattern("([a-z])(?=[A-Z])").replace_all(name, "\\1 "));
  for (const char* expression : {"(high|low)[-_. ]?noise", "(?<![a-z])(high|low)(?![a-z])"}) {
    std::set<std::string_view> levels;
    for (const Match& match : pattern(expression).find_all(words)) levels.insert(match[1]);
    if (!levels.empty()) return levels.size() == 1 ? std::string(*levels.begin()) : "";
  }
  return "";
}

// The level that a model's file is named for, and the one that it was given as. The two models have the same tensors.
struct NoiseLevel {
  const ModelView* view;
  std::string named;
  std::string given;
};

std::vector<NoiseLevel> noise_levels(const Row& family, const Views& views) {
  std::vector<NoiseLevel> levels;
  if (!family["has_noise_experts"]) return levels;
  const bool has_high = std::ranges::count(views, role::kHighNoise, &ModelView::role) > 0;
  for (const ModelView& view : views) {
    const char* given = view.role == role::kHighNoise ? "high" : has_high && view.role == role::kDenoiser ? "low" : "";
    levels.push_back({&view, level_in_name(paths::name(view.label)), given});
  }
  return levels;
}

}  // namespace

bool is_for_another_family(const Shapes& adapter, const ModelLayout& layout) {
  if (layout.is_generic) return false;
  const std::string own = diffusion_adapter_family(adapter);
  return !own.empty() && own != layout.family && !family_named(layout.family)["stands_for"].lists(own);
}

std::string misfit_note(const std::string& key, const ModelLayout& layout) {
  for (const auto& [expression, note] : family_named(layout.family)["misfit_notes"].entries()) {
    if (pattern(expression).search(key)) return note.text();
  }
  return "";
}

Warnings adapter_mixups(const std::string& name, const Shapes& adapter, const std::set<std::string>& roles,
                        const ModelLayout& layout, const Views& views) {
  Warnings warnings;
  if (!layout.has_denoiser) return warnings;
  const Row family = family_named(layout.family);
  // One for only the early blocks of this family looks like that too.
  if (const Row lookalike = family["lookalike"]; lookalike && suspected_family(adapter) == lookalike.text()) {
    warnings.emplace_back(cat(name, " has the layers of a ", lookalike.text(), " adapter, which fit ", layout.family,
                              " too. Check that it was trained for ", layout.family, "."));
  }
  const std::string wanted = level_in_name(name);
  for (const auto& [view, named, given] : noise_levels(family, views)) {
    const std::string& level = named.empty() ? given : named;
    if (wanted.empty() || level.empty() || level == wanted || !roles.contains(view->role)) continue;
    const Warning doubt(cat(name, " is named as a ", wanted, "-noise adapter, but goes into the ", level,
                            "-noise model ", view->label));
    warnings.push_back(wanted == "high" ? doubt.with(remedy::kHighNoise, role::kHighNoise)
                                        : doubt.with(remedy::kInWords, "merge it into the low-noise model"));
  }
  return warnings;
}

Warnings model_mixups(const ByName<Names>& changed, const ModelLayout& layout, const Views& views) {
  Warnings warnings;
  if (!layout.has_denoiser) return warnings;
  const Row family = family_named(layout.family);
  const Row rule = family["head_order"];
  const auto is_fused = [&](const std::string& name) {
    return name.ends_with(cat(".", rule["stacked"].text(), ".weight"));
  };
  for (const ModelView& view : views) {
    if (!rule || std::ranges::none_of(changed.get(view.role), is_fused) || !is_order_assumed(view)) continue;
    warnings.emplace_back(cat(layout.family, "'s fused attention has two row orders. ", view.label,
                              " is taken to have all q, all k, all v, as ComfyUI's files do. If it came from the "
                              "official shards, which go head by head, merge into their folder."));
  }
  for (const auto& [view, named, given] : noise_levels(family, views)) {
    if (named.empty() || given.empty() || named == given) continue;
    warnings.emplace_back(
        cat(view->label, " is named as a ", named, "-noise model, but was given as the ", given, "-noise one."));
  }
  // diffusers would choose the other of the two.
  for (const ModelView& view : views) {
    if (view.role != role::kHighNoise || changed.contains(view.role) || !changed.contains(role::kDenoiser)) continue;
    warnings.push_back(Warning(cat("No adapter changes ", view.label, ", which takes only those that are meant for it"))
                           .with(remedy::kHighNoise, role::kHighNoise));
  }
  return warnings;
}

}  // namespace lorabake::families
