"""MiniMax H3, whole or pruned."""

from lorabake_tables.diffusion.generic import image_qkv
from lorabake_tables.diffusion.schema import (
    Family,
    Gguf,
    HeadOrder,
    Marker,
    Scope,
    columns_in,
    renamed,
    swapped,
)

_TOP = renamed(
    ("video_patch_proj", "proj_in"),
    ("audio_patch_proj", "audio_proj_in"),
    ("condition_proj", "context_embedder"),
    ("time_embedder.proj_in", "time_embedder.linear_1"),
    ("time_embedder.proj_out", "time_embedder.linear_2"),
    ("final_layer.norm", "norm_out.norm"),
    ("final_layer.adaln_proj.linear", "norm_out.linear"),
    ("final_layer.video_out", "proj_out"),
    ("final_layer.audio_out", "audio_proj_out"),
)

_BLOCK = [
    image_qkv("attn.qkv_proj", "attn.qkv_stacked"),
    swapped("mlp.fc1", "ff.net.0.proj"),  # the gate, then the value
    *renamed(
        ("attn.q_norm", "attn.norm_q"),
        ("attn.k_norm", "attn.norm_k"),
        ("attn.out_proj", "attn.to_out.0"),
        ("mlp.fc2", "ff.net.2"),
    ),
]

_HEAD_ORDER = HeadOrder(
    stacked="qkv_proj",
    by_head="qkv_by_head",
    unknown="qkv_diffsynth",
    refusal=(
        "DiffSynth-Studio trains qkv_proj in its base's row order, and does not record which that was. Give the name "
        'map {"version": 1, "substring": {"qkv_by_head": "qkv_diffsynth"}} if it was trained on the official model or '
        "its unpruned NF4 copy, and the same with qkv_stacked for qkv_by_head if on ComfyUI's or a pruned one"
    ),
    head_norms=("attn.q_norm.weight", "attn.norm_q.weight"),
    head_size=128,
    by_head_class="MiniMaxH3DiTModel",
    stacked_signs=("adaln_t_table", ".comfy_quant", ".weight_scale"),
)

MINIMAX_H3 = Family(
    "MiniMax H3",
    markers=[
        Marker(r"video_patch_proj$|(transformer_)?blocks_\d+_adaln_proj_linear$|token_refiner_(refiner_)?blocks_"),
        Marker(r"blocks_\d+_attn_qkv_(proj|diffsynth)$", unless="embed|wte|tok_|lm_head|cls_|pos_embed|patch_embed"),
        Marker(r"transformer_blocks_\d+_attn_to_[qkv]$", columns_in(5376), only_in="adapter"),
    ],
    scopes=[
        Scope("", _TOP),
        Scope(("blocks.#", "transformer_blocks.#"), _BLOCK),
        Scope(("token_refiner.blocks.#", "token_refiner.refiner_blocks.#"), _BLOCK),
    ],
    encoders=["llm"],
    adapter_prefixes=["transformer_ref."],
    # Of the trainers, only DiffSynth-Studio leaves PEFT's `default` in the original names.
    respellings={r"(.*blocks\.\d+\.attn)\.qkv_proj(\.lora_[AB]\.default\.weight)": r"\1.qkv_diffsynth\2"},
    head_order=_HEAD_ORDER,
    misfit_notes={
        "adaln_proj|norm_out.linear|time_embedder": (
            "A pruned model has no time embedder, and narrower modulation layers than a whole one"
        )
    },
    gguf=Gguf("wan", original="video_patch_proj", floats="(video|audio)_patch_proj|time_embedder"),
)
