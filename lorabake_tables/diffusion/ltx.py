"""LTX-Video, and LTX-2, which adds audio to it."""

from lorabake_tables.diffusion.schema import Family, Gguf, Layer, Marker, Scope, fused, renamed


def _attention(path: str, *, is_cross: bool) -> list[Layer]:
    parts = "kv" if is_cross else "qkv"
    return [
        fused(f"{path}.to_{parts}", *(f"{path}.to_{part}" for part in parts)),
        *renamed((f"{path}.q_norm", f"{path}.norm_q"), (f"{path}.k_norm", f"{path}.norm_k")),
    ]


_BLOCK = [
    *_attention("attn1", is_cross=False),
    *_attention("attn2", is_cross=True),
    *_attention("audio_attn1", is_cross=False),
    *_attention("audio_attn2", is_cross=True),
    *_attention("audio_to_video_attn", is_cross=True),
    *_attention("video_to_audio_attn", is_cross=True),
    *renamed(
        ("scale_shift_table_a2v_ca_video", "video_a2v_cross_attn_scale_shift_table"),
        ("scale_shift_table_a2v_ca_audio", "audio_a2v_cross_attn_scale_shift_table"),
    ),
]

_SCOPES = [
    Scope("", renamed(("patchify_proj", "proj_in"), ("audio_patchify_proj", "audio_proj_in"))),
    Scope(("adaln_single", "time_embed")),
    Scope(("audio_adaln_single", "audio_time_embed")),
    Scope(("prompt_adaln_single", "prompt_adaln")),
    Scope(("audio_prompt_adaln_single", "audio_prompt_adaln")),
    Scope(("av_ca_video_scale_shift_adaln_single", "av_cross_attn_video_scale_shift")),
    Scope(("av_ca_audio_scale_shift_adaln_single", "av_cross_attn_audio_scale_shift")),
    Scope(("av_ca_a2v_gate_adaln_single", "av_cross_attn_video_a2v_gate")),
    Scope(("av_ca_v2a_gate_adaln_single", "av_cross_attn_audio_v2a_gate")),
    Scope("transformer_blocks.#", _BLOCK),
    *(
        Scope(
            (
                f"{medium}_embeddings_connector.transformer_1d_blocks.#",
                f"connectors.{medium}_connector.transformer_blocks.#",
            ),
            _attention("attn1", is_cross=False),
        )
        for medium in ("video", "audio")
    ),
]

LTX_VIDEO = Family(
    "LTX-Video",
    markers=[
        Marker("patchify_proj$", also=r"transformer_blocks_\d+_attn1_", only_in="model"),
        Marker("time_embed_emb_timestep_embedder_", also="proj_in$", only_in="model"),
    ],
    scopes=_SCOPES,
    encoders=["t5xxl"],
    gguf=Gguf("ltxv", original="patchify_proj"),
)

LTX2 = LTX_VIDEO._replace(
    name="LTX-2",
    markers=[Marker(r"audio_patchify_proj$|transformer_blocks_\d+_(audio_attn[12]|audio_to_video_attn)_")],
    encoders=["llm"],
)
