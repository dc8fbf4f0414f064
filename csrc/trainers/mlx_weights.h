// Undoes what MLX does to some models' weights as it loads them, since it trains and saves them in that form.
//
// A base that MLX has converted is in that form itself, and then nothing is undone.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/modules.h"

namespace lorabake::trainers {

// Of the models into whose matrices MLX multiplies the constants of the forward pass.
void check_not_folded(const ModelTargets& model, const std::string& label);
bool names_folded_model(const std::string& declared_base);

// Takes the 1 out of the norms that scale by 1 + weight, for which MLX stores that sum; and moves a convolution's input
// channels from its last axis to its second.
void restore_whole_weights(Layers& layers, const ModelTargets& model, const std::string& label);

}  // namespace lorabake::trainers
