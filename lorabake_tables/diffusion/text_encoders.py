"""CLIP and T5 in all their spellings, and the prefixes by which adapters address a pipeline's text encoders."""

from typing import NamedTuple

from lorabake_tables.diffusion.schema import Family, Form, Layer, Marker, Scope, SlotName, fused, renamed

# transformers 5, like the oldest checkpoints, leaves `text_model.` out. The third spelling is open_clip's.
_CLIP_TOP = [
    Layer([Form(("text_projection", "text_model.text_projection"))], transposed_if_bare=True),
    *renamed(
        ("text_model.embeddings.token_embedding", "embeddings.token_embedding", "token_embedding"),
        ("text_model.embeddings.position_embedding", "embeddings.position_embedding", "positional_embedding"),
        ("text_model.final_layer_norm", "final_layer_norm", "ln_final"),
        ("text_model.head", "head"),  # SigLIP's
    ),
]
_CLIP_BLOCK = [
    # PEFT calls the fused weight by the name of its `MultiheadAttention`; stable-diffusion.cpp renames it in place.
    fused(("attn.in_proj", "attn", "self_attn.in_proj"), "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    *renamed(
        ("self_attn.out_proj", "attn.out_proj"),
        ("mlp.fc1", "mlp.c_fc"),
        ("mlp.fc2", "mlp.c_proj"),
        ("layer_norm1", "ln_1"),
        ("layer_norm2", "ln_2"),
    ),
]

CLIP = Family(
    "CLIP",
    markers=[
        Marker(r"text_model_encoder_layers_\d+_(self_attn_|mlp_fc)"),
        Marker(r"encoder_layers_\d+_self_attn_", also="embeddings_token_embedding$"),
        Marker(r"transformer_resblocks_\d+_", also="token_embedding$"),
    ],
    scopes=[
        Scope("", _CLIP_TOP),
        Scope(("text_model.encoder.layers.#", "encoder.layers.#", "transformer.resblocks.#"), _CLIP_BLOCK),
    ],
)

# The last spelling is llama.cpp's.
_T5_TOP = [
    Layer([Form(("shared", "encoder.embed_tokens", "token_embd"))], is_tied=True),
    *renamed(("encoder.final_layer_norm", "enc.output_norm")),
]
_T5_BLOCK = renamed(
    ("layer.0.SelfAttention.q", "attn_q"),
    ("layer.0.SelfAttention.k", "attn_k"),
    ("layer.0.SelfAttention.v", "attn_v"),
    ("layer.0.SelfAttention.o", "attn_o"),
    ("layer.0.SelfAttention.relative_attention_bias", "attn_rel_b"),
    ("layer.0.layer_norm", "attn_norm"),
    ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
    ("layer.1.DenseReluDense.wi_1", "layer.1.DenseReluDense.wi", "ffn_up"),
    ("layer.1.DenseReluDense.wo", "ffn_down"),
    ("layer.1.layer_norm", "ffn_norm"),
)

T5 = Family(
    "T5",
    markers=[Marker(r"encoder_block_\d+_layer_\d_(SelfAttention|DenseReluDense)_|enc_blk_\d+_")],
    scopes=[Scope("", _T5_TOP), Scope(("encoder.block.#", "enc.blk.#"), _T5_BLOCK)],
)

# Inside an all-in-one file, where it has the names of transformers. In a file of its own, `language/` describes it.
_LLM_TRUNKS = ("model.", "", "model.language_model.", "language_model.", "language_model.model.")
LLM = Family(
    "language model",
    markers=[],
    scopes=[Scope(tuple(f"{trunk}layers.#" for trunk in _LLM_TRUNKS)), Scope(("visual", "model.visual"))],
)


class Slot(NamedTuple):
    """A text encoder's place in a pipeline."""

    name: str
    family: Family
    role: str  # of a file that holds it alone
    # Prefixes that count a pipeline's encoders, so that another kind of encoder may have them too.
    numbered: tuple[str, ...]
    roots: tuple[str, ...]  # how the paths of this kind of encoder begin
    stored: tuple[str, ...]  # its prefixes in an all-in-one file, which adapters may use as well


_FIRST = ("lora_te_", "lora_te1_", "text_encoder.", "te.", "te1.")
_SECOND = ("lora_te2_", "text_encoder_2.", "te2.")
_THIRD = ("lora_te3_", "text_encoder_3.", "te3.")
_FOURTH = ("lora_te4_", "text_encoder_4.")

_CLIP_ROOTS = ("text_model.", "text_projection", "encoder.layers.", "embeddings.", "final_layer_norm")
_T5_ROOTS = ("encoder.block.", "encoder.embed_tokens", "encoder.final_layer_norm", "shared")
_LLM_ROOTS = ("model.", "layers.", "language_model.", "embed_tokens", "lm_head", "visual.")


def _named(*names: str) -> tuple[str, ...]:
    return tuple(f"text_encoders.{name}.transformer." for name in names)


_CLIP_L_STORED = (
    *_named("clip_l", "clip_h"),
    "cond_stage_model.transformer.",
    "cond_stage_model.model.",
    "conditioner.embedders.0.transformer.",
    "te.",
)
_CLIP_G_STORED = (
    *_named("clip_g"),
    "conditioner.embedders.1.model.",
    "conditioner.embedders.1.transformer.",
    "conditioner.embedders.0.model.",  # the SDXL refiner's only encoder
    "cond_stage_model.1.transformer.",
    "cond_stage_model.1.model.",
    "te.1.",
)
_LLM_STORED = (
    *_named("llama", "gemma2_2b", "gemma3_4b", "gemma3_12b", "gpt_oss", "ministral3_3b", "mistral3_24b", "qwen25_7b"),
    *_named("qwen3_06b", "qwen3_2b", "qwen3_4b", "qwen3_8b", "qwen3vl_4b", "qwen3vl_8b", "qwen3vl_32b"),
    "text_encoders.transformer.",
)
_T5_STORED = _named("t5xxl", "umt5xxl", "umt5base", "pile_t5xl", "byt5_small")

SLOTS: dict[SlotName, Slot] = {
    # SD2's larger encoder takes this place too.
    "clip_l": Slot("CLIP-L", CLIP, "clip_l", _FIRST, _CLIP_ROOTS, _CLIP_L_STORED),
    "second_clip_l": Slot("CLIP-L", CLIP, "clip_l", _FIRST + _SECOND, _CLIP_ROOTS, _CLIP_L_STORED),
    "clip_g": Slot("CLIP-G", CLIP, "clip_g", _SECOND, _CLIP_ROOTS, _CLIP_G_STORED),
    # Trainers disagree on T5's number, but its paths leave no doubt.
    "t5xxl": Slot("T5", T5, "t5xxl", _FIRST + _SECOND + _THIRD, _T5_ROOTS, _T5_STORED),
    "llm": Slot("text encoder", LLM, "llm", _FIRST + _FOURTH, _LLM_ROOTS, _LLM_STORED),
}
