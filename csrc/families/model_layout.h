// The layout of the models of one run, with what the plan and the adapters' readers must know besides.
#pragma once

#include <optional>

#include "base/by_name.h"
#include "base/error.h"
#include "base/names.h"
#include "layout/layout.h"

namespace lorabake {

// Of an absent component that no file can hold, since conversion leaves it out.
inline constexpr const char* kDroppedRole = "dropped";
// The layers that are `Conv1D`, and so [in, out], in GPT-2 and its kin. Other models use the names for ordinary ones.
inline constexpr std::array kConv1dLayers = {"c_attn", "q_attn", "c_proj", "c_fc", "c_fc2"};

// An embedding table that is the output head too. The head's targets lie in `head`, which may not be stored.
struct Tie {
  std::string role;
  std::string embedding;
  std::string head;
  std::optional<Warning> refusal = {};  // why this model cannot be untied
};

// These fields are no part of a layout file.
struct ModelLayout : Layout {
  std::vector<Tie> ties;
  bool has_denoiser = false;
  // Nothing but the tensors' own names is known, so a layer may be stored [in, out] without our knowing.
  bool is_generic = false;
  // transformers holds this model's expert stacks as [experts, in, out]. Targets are [experts, out, in] still.
  bool has_transposed_experts = false;
  bool flags_experts = false;  // transformers sets `is_transposed` on its expert modules
  // transformers holds its kConv1dLayers as [in, out], and conversion to GGUF has turned them round. In a checkpoint,
  // their placements are transposed instead.
  bool has_converted_conv1d = false;
  // What to tell a user whose adapter lands nowhere, if this model has a likely cause of its own.
  std::optional<Warning> mismatch_advice;
  Warnings warnings;
};

// Stands in for a part that no input holds, so that unmatched keys with its prefixes only warn.
Component absent_component(std::string name, std::string role, Names prefixes);

// Gives a refusal to each target that lies in one of this model's tensors. `reasons` is by their names.
void refuse_changes(Layout& layout, const std::string& role, const ByName<std::string>& reasons);
// Lets these token tables of a GGUF grow. They have `rows` now. With `drops_padding`, the checkpoint's further rows,
// which the converter has cut, are no longer taken for padding.
void let_tables_grow(Layout& layout, const std::string& role, const Names& tables, int64_t rows, bool drops_padding);
// Gives both sides of each tie a refusal, for a front end that has nowhere to put a second table.
void refuse_ties(ModelLayout& layout);

}  // namespace lorabake
