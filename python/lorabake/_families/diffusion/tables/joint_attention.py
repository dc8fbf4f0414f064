"""Attention over image and text together, which diffusers and vLLM spell alike in every family."""

from lorabake._families.diffusion.schema import Layer, fused


def image_qkv(original: str = "") -> Layer:
    return fused(f"{original} attn.to_qkv", "attn.to_q", "attn.to_k", "attn.to_v")


def text_qkv(original: str = "") -> Layer:
    # vLLM's `add_kv_proj` holds all three, despite its name.
    whole = f"{original} attn.to_added_qkv attn.add_kv_proj"
    return fused(whole, "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
