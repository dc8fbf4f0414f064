"""The other names of a checkpoint's parameters: those of transformers in memory, of MLX and of vLLM."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lorabake._families.direct import add_attention_names, add_rootless_names
from lorabake._families.hints import Hints
from lorabake._families.language.architectures import Architecture
from lorabake._families.language.experts import add_experts
from lorabake._families.packed import PACKINGS, Packing, packed_targets
from lorabake._families.placements import Parameters, add_aliases


class _Rename(NamedTuple):
    old: str
    new: str
    where: str = ""  # a regular expression that the name must hold


_SWIN_BLOCK = r"layers\.\d+\.blocks\."
_CLIP_PART = r"vision_tower\.(encoder\.layers|embeddings|pre_layrnorm|post_layernorm|head)\."

_RENAMES = (
    _Rename("vision_tower.vision_model.", "vision_tower."),
    _Rename("vision_tower.", "vision_tower.vision_model.", _CLIP_PART),
    _Rename("block_sparse_moe.router.layer.", "block_sparse_moe.router."),
    _Rename(".block_sparse_moe.", ".mlp."),
    _Rename("LayerNorm.gamma", "LayerNorm.weight"),
    _Rename("LayerNorm.beta", "LayerNorm.bias"),
    _Rename("attention.self.query.", "attention.q_proj.", _SWIN_BLOCK),
    _Rename("attention.self.key.", "attention.k_proj.", _SWIN_BLOCK),
    _Rename("attention.self.value.", "attention.v_proj.", _SWIN_BLOCK),
    _Rename("attention.output.dense.", "attention.o_proj.", _SWIN_BLOCK),
    _Rename("intermediate.dense.", "mlp.fc1.", _SWIN_BLOCK),
    _Rename("output.dense.", "mlp.fc2.", r"blocks\.\d+\.output\.dense\."),
    # Step-VL: from a checkpoint in vLLM's names, and then to them.
    _Rename(".attn.qkv_proj.", ".attn.in_proj_", r"resblocks\."),
    _Rename(".attn.qkv_proj.", ".attn.", r"resblocks\."),
    _Rename(".mlp.fc1.", ".mlp.c_fc.", r"resblocks\."),
    _Rename(".mlp.fc2.", ".mlp.c_proj.", r"resblocks\."),
    _Rename(".attn.in_proj_weight", ".attn.qkv_proj.weight"),
    _Rename(".attn.in_proj_bias", ".attn.qkv_proj.bias"),
    _Rename(".mlp.c_fc.", ".mlp.fc1.", r"resblocks\."),
    _Rename(".mlp.c_proj.", ".mlp.fc2.", r"resblocks\."),
)

# Without a config, names tell CodeGen and MiniMax.
_INTERLEAVED_QKV = re.compile(r"(^|\.)h\.\d+\.attn\.qkv_proj\.weight|self_attn\.output_gate\.weight")


def add_spellings(parameters: Parameters, config: Mapping[str, Any], hints: Hints, architecture: Architecture) -> None:
    """Adds every other name that an adapter may have for these parameters, for their parts and for their stacks."""
    add_attention_names(parameters)
    add_experts(parameters, hints, architecture.has_alternating_experts)
    for old, new, where in _RENAMES:
        names = [name for name in parameters if old in name and re.search(where, name)]
        add_aliases(parameters, [(name.replace(old, new, 1), parameters[name]) for name in names])
    dense = {name: target for name, target in parameters.items() if ".experts." not in name and not target.stacked}
    parameters.update(packed_targets(dense, _packings(dense, architecture), config, hints))
    add_rootless_names(parameters)


def _packings(parameters: Parameters, architecture: Architecture) -> list[Packing]:
    """The packed modules, with a refusal to cut those that this model interleaves."""
    interleaved = set(architecture.interleaved)
    if _INTERLEAVED_QKV.search("\n".join(parameters)):
        interleaved.add("qkv_proj")
    reason = "this model interleaves the parts of {0} head by head, so it takes adapters only for {0} as a whole"
    return [
        packing._replace(refusal=reason.format(packing.packed)) if packing.packed in interleaved else packing
        for packing in PACKINGS
    ]
