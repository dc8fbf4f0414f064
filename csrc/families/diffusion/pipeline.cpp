#include "families/diffusion/pipeline.h"

#include "families/diffusion/components.h"
#include "families/diffusion/recognition.h"
#include "families/language/language.h"

namespace lorabake::families {
namespace {

// llama.cpp's architectures for a whole T5 and for its encoder alone. Its other ones are never a pipeline's encoder.
constexpr const char* kWholeT5 = "t5";
constexpr const char* kLoneT5Encoder = "t5encoder";

const ModelView& view_in_role(const Views& views, const std::string& role) {
  return *std::ranges::find(views, role, &ModelView::role);
}

// What all the files of a run hold.
struct PipelineContents {
  explicit PipelineContents(const Views& views) {
    // A file given for one part comes before the same part of an all-in-one file, as in stable-diffusion.cpp.
    for (const bool is_main : {false, true}) {
      for (const ModelView& view : views) {
        if (is_main != (view.role == role::kMain)) continue;
        ModelParts found = find_parts(view);
        append(parts, std::move(found.parts));
        if (!found.rest.empty()) rests.add(view.role, std::move(found.rest));
      }
    }
    for (const Part& part : parts) {
      if (part.slot.empty()) denoisers.push_back(&part);
    }
    std::ranges::stable_sort(denoisers, {}, [](const Part* part) { return part->role == role::kHighNoise; });
  }

  bool holds_encoder(const std::string& role) const {
    return std::ranges::any_of(parts, [&](const Part& part) { return part.slot == role; });
  }

  std::vector<Part> parts;
  std::vector<const Part*> denoisers;
  ByName<Shapes> rests;  // by role
};

Warnings shadowing_warnings(const Views& views, const std::vector<Part>& parts) {
  ByName<std::string> separate;  // each slot's role
  Warnings warnings;
  for (const Part& part : parts) {  // the main model's come last
    if (!is_among(part.role, {role::kMain, role::kHighNoise})) separate.set(part.slot, part.role);
    if (part.role != role::kMain || !separate.contains(part.slot)) continue;
    warnings.emplace_back(cat(view_in_role(views, role::kMain).label, " and ",
                              view_in_role(views, separate.get(part.slot)).label, " both hold a ",
                              part.slot.empty() ? "denoiser" : slot_named(part.slot)["name"].text(),
                              "; adapters go into the latter."));
  }
  return warnings;
}

// A language model in a file of its own may be in any of the forms that `language/` knows, with its vision tower.
std::vector<const ModelView*> views_of_llm(const Views& views, const std::vector<Part>& parts) {
  std::vector<const ModelView*> own;
  if (std::ranges::none_of(parts, [](const Part& part) { return part.role == role::kLlm && part.prefix.empty(); }))
    return own;
  for (const ModelView& view : views) {
    if (is_among(view.role, {role::kLlm, role::kMmproj})) own.push_back(&view);
  }
  return own;
}

}  // namespace

std::optional<ModelLayout> pipeline_layout(const Views& views, const Hints& hints) {
  const auto is_language_gguf = [](const ModelView& view) {
    return view.role == role::kMain && !is_among(view.llama_cpp_architecture(), {"", kLoneT5Encoder});
  };
  if (std::ranges::all_of(views, is_language_gguf)) return std::nullopt;
  const PipelineContents contents(views);
  if (contents.parts.empty()) return std::nullopt;
  const bool has_denoiser = !contents.denoisers.empty();
  const Row family = has_denoiser ? contents.denoisers.front()->family : contents.parts.front().family;
  // The family's own slots know the numbers that its trainers give the encoders.
  ByName<std::string> slot_by_role;
  for (const std::string& key :
       has_denoiser ? family["encoders"].names() : Names(role::kEncoders.begin(), role::kEncoders.end())) {
    slot_by_role.set(slot_named(key)["role"].text(), key);
  }

  const std::vector<const ModelView*> of_llm = views_of_llm(views, contents.parts);
  const auto is_of_llm = [&](const std::string& role) {
    return std::ranges::count(of_llm, role, &ModelView::role) > 0;
  };
  ModelLayout layout = of_llm.empty() ? ModelLayout() : language_layout(of_llm, hints);
  std::vector<Component> all;
  all.reserve(contents.denoisers.size() + layout.components.size());
  for (const Part* part : contents.denoisers)
    all.push_back(denoiser_component(*part, view_in_role(views, part->role), hints));
  for (Component& component : layout.components) all.push_back(language_encoder(std::move(component)));
  Names stored_names;
  for (const Part& part : contents.parts) {
    if (!has_denoiser) append(stored_names, part.shapes.names());
    if (part.slot.empty() || is_of_llm(part.role)) continue;
    all.push_back(encoder_component(
        part, slot_named(slot_by_role.contains(part.slot) ? slot_by_role.get(part.slot) : part.slot)));
  }
  for (const auto& [role, rest] : contents.rests) {
    if (!is_of_llm(role)) all.push_back(rest_component(role, rest));
  }
  for (const auto& [role, key] : slot_by_role) {
    if (!contents.holds_encoder(role)) all.push_back(absent_encoder(slot_named(key)));
  }
  if (!has_denoiser) all.push_back(absent_denoiser(stored_names));

  layout.family = family["name"].text();
  layout.components = std::move(all);
  layout.architecture = views.size() == 1 ? views.front().llama_cpp_architecture() : "";
  layout.has_denoiser = has_denoiser;
  layout.is_generic = is_unknown(family);
  layout.warnings = shadowing_warnings(views, contents.parts);
  if (contents.denoisers.size() == 1 && contents.denoisers.front()->role == role::kHighNoise) {
    layout.mismatch_advice = Warning("The high-noise model takes only the adapters that are meant for it")
                                 .with(remedy::kHighNoise, role::kHighNoise)
                                 .with(remedy::kGiveModel, role::kDenoiser);
  }
  return layout;
}

void add_as_text_encoder(ModelLayout& layout, const ModelView& view) {
  if (!is_among(view.llama_cpp_architecture(), {"", kWholeT5})) return;
  Shapes shapes;
  for (const auto& [name, tensor] : view.tensors) shapes.add(name, tensor.shape());
  const std::string key = encoder_slot(shapes);
  if (key.empty()) return;
  layout.components.push_back(
      encoder_component({view.role, key, slot_named(key)["family"], "", shapes}, slot_named(key)));
  for (const char* other : role::kEncoders) {
    if (other != key) layout.components.push_back(absent_encoder(slot_named(other)));
  }
  layout.components.push_back(absent_denoiser(shapes.names()));
}

}  // namespace lorabake::families
