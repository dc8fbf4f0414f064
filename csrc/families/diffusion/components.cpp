#include "families/diffusion/components.h"

#include <set>

#include "checks/adapter_scales.h"
#include "families/diffusion/head_order.h"
#include "families/diffusion/recognition.h"
#include "families/diffusion/sites.h"
#include "families/direct.h"

namespace lorabake::families {
namespace {

Names slot_prefixes(const Row& slot) {
  Names prefixes = slot["numbered"].names();
  append(prefixes, slot["stored"].names());
  return prefixes;
}

// Refuses a text projection that stable-diffusion.cpp renamed, unless fused attention shows that it is open_clip's.
// open_clip's projection is transposed and transformers' is not, and both get the same new name.
void refuse_unknown_orientation(const Part& part, std::vector<Target>& targets) {
  if (!part.shapes.contains("text_model.text_projection")) return;
  if (part.shapes.any_name([](const std::string& name) { return holds(name, ".in_proj."); })) return;
  for (Target& target : targets) {
    if (!target.placements.front().transposed) continue;
    target.refusal =
        "stable-diffusion.cpp renamed this tensor without recording whether it is transposed. Merge into the "
        "checkpoint that the file was converted from";
  }
}

}  // namespace

Component denoiser_component(const Part& part, const ModelView& view, const Hints& hints) {
  const bool is_high_noise = part.role == role::kHighNoise;
  Names prefixes = denoiser_prefixes();
  append(prefixes, part.family["adapter_prefixes"].names());
  append(prefixes, wrapped({part.prefix}));
  return {is_high_noise ? "high-noise denoiser" : "denoiser",    part.role, distinct(prefixes),
          in_both_orders(part_targets(part), part, view, hints), {},        is_high_noise};
}

// A key that names no encoder goes to the first with its path. CLIP-L and CLIP-G differ in width, so a key that reaches
// the wrong one is refused.
Component encoder_component(const Part& part, const Row& slot) {
  Names prefixes = slot_prefixes(slot);
  append(prefixes, Row("diffusion", "anonymous prefixes").names());
  std::vector<Target> targets = part_targets(part);
  refuse_unknown_orientation(part, targets);
  return {slot["name"].text(), part.role, distinct(prefixes), std::move(targets), {}};
}

// Its own `transformer.` and `lora_unet_` would take keys that are meant for a denoiser.
Component language_encoder(Component component) {
  const Row slot = slot_named(role::kLlm);
  Names roots = component.prefixes;
  if (component.absent_flag.empty()) {
    roots = {""};
    std::ranges::copy_if(trunk_roots(), std::back_inserter(roots),
                         [](const std::string& root) { return holds(root, "model"); });
    component.prefixes = wrapped(roots);
  }
  std::erase_if(roots, [](const std::string& root) { return root.starts_with(kPeftPrefix); });
  Names prefixes = combined(slot_prefixes(slot), roots);
  append(prefixes, component.prefixes);
  component.prefixes = distinct(prefixes);
  if (component.name == role::kLlm) component.name = slot["name"].text();
  return component;
}

Component rest_component(const std::string& role, const Shapes& shapes) {
  Component rest = {"other tensors", role, {"", std::string(kPeftPrefix), "lora_"}, {}, {}};
  for (const auto& [name, shape] : shapes) rest.targets.push_back(own_target(name, shape, name));
  return rest;
}

// A numbered prefix counts only with its paths, so that a stray key stays an error.
Component absent_encoder(const Row& slot) {
  const Names numbered = slot["numbered"].names();
  Names prefixes = combined(numbered, slot["roots"].names());
  for (const std::string& prefix : slot["stored"].names()) {
    if (!starts_with_any(prefix, numbered)) prefixes.push_back(prefix);
  }
  return absent_component(slot["name"].text(), slot["role"].text(), std::move(prefixes));
}

Component absent_denoiser(const Names& stored_names) {
  const Names anonymous = Row("diffusion", "anonymous prefixes").names();
  Names prefixes = Row("diffusion", "named prefixes").names();
  append(prefixes, combined(anonymous, Row("diffusion", "roots").names()));
  std::set<std::string> taken;
  for (const std::string& name : stored_names) {
    for (const std::string& prefix : anonymous) taken.insert(cat(prefix, name.substr(0, name.find('.')), "."));
  }
  std::erase_if(prefixes, [&](const std::string& prefix) { return taken.contains(prefix); });
  return absent_component("denoiser", role::kDenoiser, std::move(prefixes));
}

}  // namespace lorabake::families
