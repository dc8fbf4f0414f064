// Finds the denoiser and the text encoders in a file, which may hold one of them or a whole pipeline.
#pragma once

#include "models/view.h"
#include "tables/row.h"

namespace lorabake::families {

// A denoiser or a text encoder, as one file holds it.
struct Part {
  std::string role;
  std::string slot;  // empty for a denoiser
  Row family;
  std::string prefix;
  Shapes shapes;  // by name without the prefix
};

struct ModelParts {
  std::vector<Part> parts;
  Shapes rest;  // the VAE and whatever else belongs to no part
};

// A text encoder's place in a pipeline.
inline Row slot_named(std::string_view key) { return Row("diffusion", "slots")[key]; }

// Throws if the model is given as a text encoder of another kind than it is.
ModelParts find_parts(const ModelView& view);
// The place that a T5 or CLIP model, in a file of its own, would take in a pipeline. Empty for any other model.
std::string encoder_slot(const Shapes& shapes);

}  // namespace lorabake::families
