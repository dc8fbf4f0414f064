#include "families/diffusion/parts.h"

#include "families/diffusion/recognition.h"

namespace lorabake::families {
namespace {

// With one of these, T5 or CLIP is more than a text encoder.
bool is_beyond_the_encoder(const std::string& name) {
  return starts_with_any(name, {"decoder.", "dec.", "lm_head.", "vision_model.", "visual.", "audio_model."});
}

std::optional<Row> encoder_family(const Shapes& shapes) {
  return model_family(shapes, {slot_named("t5xxl")["family"], slot_named("clip_l")["family"]});
}

// The shapes that the parameters had in training, which GGUF writers change while keeping the elements in order.
Shapes trained_shapes(const ModelView& view) {
  Shapes shapes = view.original_shapes();
  // stable-diffusion.cpp stores [out, in, t, y, x] as [out·in, t, y, x]. The bias tells `out`.
  for (auto& [name, shape] : shapes) {
    if (shape.size() != 4 || !name.ends_with(".weight")) continue;
    const Shape bias = shapes.get(without_suffix(name, "weight") + "bias");
    // A transposed convolution is [in, out, y, x], and its bias as long as its second axis.
    if (bias.size() != 1 || bias[0] == 0 || bias[0] == shape[0] || bias[0] == shape[1] || shape[0] % bias[0] != 0)
      continue;
    shape[0] /= bias[0];
    shape.insert(shape.begin(), bias[0]);
  }
  return shapes;
}

Shapes under(const std::string& prefix, const Shapes& shapes) {
  Shapes inner;
  for (const auto& [name, shape] : shapes) {
    if (name.starts_with(prefix)) inner.add(name.substr(prefix.size()), shape);
  }
  return inner;
}

Shapes outside(const std::string& prefix, const Shapes& shapes) {
  return shapes.filtered([&](const std::string& name, const Shape&) { return !name.starts_with(prefix); });
}

std::optional<Part> find_denoiser(const ModelView& view, const Shapes& shapes) {
  const std::vector<Row> families = Row("diffusion", "families").items();
  ByName<std::vector<Row>> by_own_prefix;
  for (const Row& family : families) {
    for (const std::string& prefix : family["stored_prefixes"].names()) by_own_prefix.add(prefix).push_back(family);
  }
  for (const auto& [prefix, owners] : by_own_prefix) {
    Shapes inner = under(prefix, shapes);
    if (const auto family = model_family(inner, owners)) return Part{view.role, "", *family, prefix, std::move(inner)};
  }
  const bool is_declared = is_among(view.role, {role::kDenoiser, role::kHighNoise}) ||
                           Row("diffusion", "architectures").lists(view.gguf_architecture());
  for (const std::string& prefix : Row("diffusion", "stored prefixes").names()) {
    Shapes inner = under(prefix, shapes);
    if (inner.empty()) continue;
    const bool is_certain =
        Row("diffusion", "certain stored prefixes").lists(prefix) || (is_declared && prefix.empty());
    const std::optional<Row> family = model_family(inner, families);
    if (family || is_certain) return Part{view.role, "", family.value_or(unknown_family()), prefix, std::move(inner)};
  }
  return std::nullopt;
}

std::optional<Part> find_lone_encoder(const ModelView& view, const Shapes& shapes) {
  if (view.role != role::kMain || shapes.any_name(is_beyond_the_encoder)) return std::nullopt;
  const std::string slot = encoder_slot(shapes);
  if (slot.empty()) return std::nullopt;
  return Part{view.role, slot, slot_named(slot)["family"], "", shapes};
}

Part encoder_in_role(const ModelView& view, const Shapes& shapes) {
  const Row slot = slot_named(view.role);
  std::optional<Row> found = encoder_family(shapes);
  if (!found) found = model_family(shapes, Row("diffusion", "families").items());
  if (!found || (*found)["name"].text() == slot["family"]["name"].text())
    return {view.role, view.role, slot["family"], "", shapes};
  const std::string fitting = encoder_slot(shapes);
  throw Error(code::kInvalidFile,
              cat(view.label, " is given as the ", view.role == role::kLlm ? "language-model" : slot["name"].text(),
                  " text encoder, but its tensors are those of ", (*found)["name"].text()))
      .with(remedy::kGiveModel, fitting.empty() ? role::kDenoiser : fitting);
}

}  // namespace

ModelParts find_parts(const ModelView& view) {
  ModelParts found = {{}, trained_shapes(view)};
  std::vector<std::pair<std::string, std::string>> stored_encoders;
  for (const auto& [key, slot] : Row("diffusion", "slots").entries()) {
    for (const std::string& prefix : key == slot["role"].text() ? slot["stored"].names() : Names())
      stored_encoders.emplace_back(prefix, key);
  }
  // Longest first, since `te.` begins `te.1.`.
  std::ranges::stable_sort(stored_encoders, std::greater(), [](const auto& entry) { return entry.first.size(); });
  for (const auto& [prefix, slot] : stored_encoders) {
    Shapes inner = under(prefix, found.rest);
    if (inner.empty()) continue;
    found.parts.push_back({view.role, slot, slot_named(slot)["family"], prefix, std::move(inner)});
    found.rest = outside(prefix, found.rest);
  }
  std::optional<Part> own;
  if (is_among(view.role, role::kEncoders) || view.role == role::kLlm) {
    if (found.parts.empty()) own = encoder_in_role(view, found.rest);
  } else {
    own = find_denoiser(view, found.rest);
    if (!own) own = find_lone_encoder(view, found.rest);
  }
  if (!own) return found;
  found.rest = outside(own->prefix, found.rest);
  found.parts.insert(found.parts.begin(), std::move(*own));
  return found;
}

std::string encoder_slot(const Shapes& shapes) {
  constexpr int64_t kClipGWidth = 1280;
  const std::optional<Row> family = encoder_family(shapes);
  if (!family) return "";
  if ((*family)["name"].text() == slot_named("t5xxl")["family"]["name"].text()) return "t5xxl";
  for (const auto& [name, shape] : shapes) {
    const bool is_query = ends_with_any(name, {"q_proj.weight", "in_proj_weight", "in_proj.weight"});
    if (is_query && !is_beyond_the_encoder(name) && !shape.empty() && shape.back() == kClipGWidth) return "clip_g";
  }
  return "clip_l";
}

}  // namespace lorabake::families
