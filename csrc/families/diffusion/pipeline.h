// The layout of image and video models, and of their text encoders.
#pragma once

#include "families/hints.h"
#include "families/model_layout.h"

namespace lorabake::families {

// Nothing unless some view holds a denoiser, or nothing but a text encoder.
std::optional<ModelLayout> pipeline_layout(const Views& views, const Hints& hints);
// Lets a whole T5 or CLIP model take the adapters of pipelines that use its text encoder. Others stay as they are.
void add_as_text_encoder(ModelLayout& layout, const ModelView& view);

}  // namespace lorabake::families
