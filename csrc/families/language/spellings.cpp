#include "families/language/spellings.h"

#include "base/pattern.h"
#include "families/direct.h"
#include "families/language/experts.h"
#include "families/packed.h"

namespace lorabake::families {
namespace {

struct Respelling {
  std::string_view old;
  std::string_view replacement;
  std::string_view where = {};  // a regular expression that the name must hold
};

constexpr std::string_view kSwinBlock = R"(layers\.\d+\.blocks\.)";
constexpr std::string_view kResBlock = R"(resblocks\.)";

constexpr Respelling kRespellings[] = {
    {"vision_tower.vision_model.", "vision_tower."},
    {"vision_tower.", "vision_tower.vision_model.",
     R"(vision_tower\.(encoder\.layers|embeddings|pre_layrnorm|post_layernorm|head)\.)"},
    {"block_sparse_moe.router.layer.", "block_sparse_moe.router."},
    {".block_sparse_moe.", ".mlp."},
    {"LayerNorm.gamma", "LayerNorm.weight"},
    {"LayerNorm.beta", "LayerNorm.bias"},
    {"attention.self.query.", "attention.q_proj.", kSwinBlock},
    {"attention.self.key.", "attention.k_proj.", kSwinBlock},
    {"attention.self.value.", "attention.v_proj.", kSwinBlock},
    {"attention.output.dense.", "attention.o_proj.", kSwinBlock},
    {"intermediate.dense.", "mlp.fc1.", kSwinBlock},
    {"output.dense.", "mlp.fc2.", R"(blocks\.\d+\.output\.dense\.)"},
    // Step-VL: from a checkpoint in vLLM's names, and then to them.
    {".attn.qkv_proj.", ".attn.in_proj_", kResBlock},
    {".attn.qkv_proj.", ".attn.", kResBlock},
    {".mlp.fc1.", ".mlp.c_fc.", kResBlock},
    {".mlp.fc2.", ".mlp.c_proj.", kResBlock},
    {".attn.in_proj_weight", ".attn.qkv_proj.weight"},
    {".attn.in_proj_bias", ".attn.qkv_proj.bias"},
    {".mlp.c_fc.", ".mlp.fc1.", kResBlock},
    {".mlp.c_proj.", ".mlp.fc2.", kResBlock},
};

// nn.MultiheadAttention holds its packed projection as bare parameters, and PEFT adapts it under the module's name.
void add_attention_names(Parameters& parameters) {
  Named aliases;
  for (const auto& [ending, suffix] : {std::pair(".in_proj_weight", ".weight"), {".in_proj_bias", ".bias"}}) {
    for (const auto& [name, target] : parameters) {
      if (name.ends_with(ending)) aliases.emplace_back(without_suffix(name, ending) + suffix, target);
    }
  }
  add_aliases(parameters, aliases);
}

// With a refusal to cut the modules that this model interleaves.
Packings packings_for(const Parameters& parameters, Names interleaved) {
  // Without a config, names tell CodeGen and MiniMax.
  const auto shows_it = [](const std::string& name) {
    return holds(name, "self_attn.output_gate.weight") ||
           (holds(name, ".attn.qkv_proj.weight") && pattern(R"((^|\.)h\.\d+\.attn\.qkv_proj\.weight)").search(name));
  };
  if (parameters.any_name(shows_it)) interleaved.emplace_back("qkv_proj");
  Packings packings = usual_packings();
  for (Packing& packing : packings) {
    if (!is_among(packing.packed, interleaved)) continue;
    packing.refusal = cat("this model interleaves the parts of ", packing.packed,
                          " head by head, so it takes adapters only for ", packing.packed, " as a whole");
  }
  return packings;
}

}  // namespace

void add_spellings(Parameters& parameters, const Value& config, const Hints& hints, Names interleaved,
                   bool has_alternating_experts) {
  add_attention_names(parameters);
  add_experts(parameters, hints, has_alternating_experts);
  for (const auto& [old, replacement, where] : kRespellings) {
    Named aliases;
    for (const auto& [name, target] : parameters) {
      if (!holds(name, old) || (!where.empty() && !pattern(where).search(name))) continue;
      aliases.emplace_back(replaced_once(name, old, replacement), target);
    }
    add_aliases(parameters, aliases);
  }
  const Parameters dense = parameters.filtered(
      [](const std::string& name, const TargetPtr& target) { return !holds(name, ".experts.") && !is_stack(target); });
  parameters.set_all(packed_targets(dense, packings_for(dense, std::move(interleaved)), config, hints));
  Named rootless;
  for (const auto& [name, target] : parameters) rootless.emplace_back(without_root(name), target);
  add_aliases(parameters, rootless);
}

}  // namespace lorabake::families
