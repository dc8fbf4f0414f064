// The steps that rewrite a PEFT adapter's layers in place into what binding reads. peft.cpp has their order.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/opened.h"
#include "trainers/peft/config.h"

namespace lorabake::trainers {

// What the steps go by.
struct PeftContext {
  const OpenedAdapter& adapter;
  const PeftConfig& config;
  const ModelTargets& model;
};

// ---- keys.cpp ----

// Groups the trained tensors by layer, under the names that save_pretrained() would give them.
Layers read_peft_layers(const std::vector<Tensor>& tensors, const std::string& label);
// Throws for the pieces that a sharded training run saves without gathering the weights.
void check_gathered(const Layers& layers, const std::string& label);

// ---- exported.cpp: adapters in PEFT's form that PEFT did not save ----

// Leaves out the empty pairs that a trainer saves for layers that the model does not have.
void drop_placeholders(Layers& layers, const Trainers& trainers);
// Gives each expert a view of the factor that it shares with the others.
void share_out_factors(Layers& layers);
// What models call the layer that a trainer saves this pair for, if they call it otherwise.
Names other_names(const Layer& layer, const Trainers& trainers);

// ---- announced.cpp ----

// Throws for tensors that neither the config, nor PEFT's habits, nor the trainer's explain. A name that is neither an
// adapter's nor a parameter's passes, and is refused when it lands nowhere.
void check_announced(const Layers& layers, const PeftContext& context);

// ---- experts.cpp: LoRA on bare parameters (`target_parameters`), which are mostly stacks of experts ----

// Throws for factors with an axis of experts, which exporters write, where a slice may be stored either way round.
void check_stacked_factors(const Layers& layers, const PeftContext& context);
// Gives each pair on a bare parameter that parameter's name, its scale, and an axis of experts if it has one.
void resolve_parameters(Layers& layers, const PeftContext& context);

// ---- rope.cpp: a trainer whose export leaves some rows of queries and keys in another order than transformers' ----

// The one that wrote this adapter's queries or keys, or may have.
std::optional<Row> possible_rope_exporter(const Layers& layers, const OpenedAdapter& adapter);
// Throws if the adapter may or may not be that trainer's, and that makes a difference.
void restore_rope_rows(Layers& layers, const PeftContext& context);

// ---- algorithms.cpp ----

// Adds to each layer's tensors what its algorithm keeps in the config.
void resolve_algorithms(Layers& layers, const PeftContext& context);
// Lets a table grow by trained tokens that were saved without it, if they fill every new row.
void grow_for_tokens(Layers& layers, const ModelTargets& model);

// ---- orientation.cpp: layers that transformers holds as [in, out], such as GPT-2's Conv1D ----

// A known family's targets never are.
bool is_held_transposed(const Layer& layer, const Target& target, const ModelLayout& layout);
void orient_saved_weights(Layers& layers, const ModelTargets& model);
// For a model of no known family, whose targets are as stored. The factors of such layers keep the usual shapes.
void orient_factors(const std::vector<Layer*>& layers, const PeftContext& context);

// ---- tied.cpp: an embedding table that is the output head too. The merge follows the unmerged model's forward pass
// ----

// Gives both sides of a tie what they share. If they end up the same, drops the head's keys and returns true.
bool resolve_tie(Layers& layers, const Tie& tie, const PeftContext& context);
// Of trained tokens that were saved once for both sides, and miss the head that a GGUF stores anyway.
Warnings lost_tie_warnings(const Layers& layers, const PeftContext& context);

}  // namespace lorabake::trainers
