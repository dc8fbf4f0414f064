// Gives each part of a pipeline the prefixes by which adapters address it, and stands in for the missing parts.
#pragma once

#include "families/diffusion/parts.h"
#include "families/hints.h"
#include "families/model_layout.h"

namespace lorabake::families {

Component denoiser_component(const Part& part, const ModelView& view, const Hints& hints);
Component encoder_component(const Part& part, const Row& slot);
// A component of a language model's own layout, under the prefixes of a pipeline's adapters.
Component language_encoder(Component component);
// The tensors of no part, such as the VAE, under their own names.
Component rest_component(const std::string& role, const Shapes& shapes);

Component absent_encoder(const Row& slot);
// Less the prefixes that begin a stored name, as `transformer.` does in open_clip.
Component absent_denoiser(const Names& stored_names);

}  // namespace lorabake::families
