// Embeddings and output heads of checkpoints: which are one tensor, and which may grow with the vocabulary.
//
// This is the one place where a layout depends on a model's bytes: a stored head is tied only if it is a copy.
#pragma once

#include "families/hints.h"
#include "families/model_layout.h"
#include "families/targets.h"

namespace lorabake::families {

// Whether a checkpoint's parameter of this name has a row for each token.
bool is_vocabulary_sized(std::string_view name);

// Returns the model's tie, if it has one. Adds the tied head to the parameters, and lets a folder's tables grow.
// `head_module` is empty where the head has the usual name for its embedding.
std::vector<Tie> add_vocabulary(const ModelView& view, Parameters& parameters, const Hints& hints,
                                const std::string& head_module);
// Extends an encoder-decoder's one table to the copies that its sides store, and refuses a change to one side.
void add_shared_embedding(Parameters& parameters);

}  // namespace lorabake::families
