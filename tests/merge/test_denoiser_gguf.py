"""What ComfyUI-GGUF needs of a denoiser's GGUF. `tests/manual/sample_with_comfyui.py` tries the loader itself."""

import gguf
import ml_dtypes
import pytest

from lorabake import apply_lora
from support import diffusion_models as models
from support import recent_denoisers as recent
from support.diffusion_adapters import kohya_pair
from support.diffusion_models import random_weights, under
from support.files import read_tensors, write_gguf, write_safetensors

ACCEPTED = {"flux", "sd1", "sdxl", "sd3", "aura", "hidream", "cosmos", "ltxv", "hyvid", "wan", "lumina2", "qwen_image"}
DENOISERS = models.DENOISERS | recent.RECENT_DENOISERS
# A family's architecture, a linear layer, and tensors that the loader takes as they are stored.
CASES = {
    "Wan": ("wan", "blocks.0.ffn.0", ["blocks.0.modulation", "head.modulation", "patch_embedding.weight"]),
    "Z-Image": ("lumina2", "layers.0.attention.qkv", ["x_pad_token", "layers.0.ffn_norm1.weight"]),
    "SD3": ("sd3", "joint_blocks.0.x_block.mlp.fc1", ["pos_embed", "x_embedder.proj.bias"]),
    "LTX-2": ("ltxv", "transformer_blocks.0.attn1.to_q", ["transformer_blocks.0.scale_shift_table"]),
    "HiDream": ("hidream", "caption_projection.0.linear", ["double_stream_blocks.0.block.ff_i.gate.weight"]),
    "HunyuanVideo 1.5": ("hyvid", "double_blocks.0.img_attn_q", ["img_in.proj.weight", "cond_type_embedding.weight"]),
}


def converted(folder, model, shapes, **options):
    name, shape = next((name, shape) for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight"))
    pair, _ = kohya_pair("diffusion_model." + name.removesuffix(".weight"), shape)
    report = apply_lora(model, write_safetensors(folder / "lora.safetensors", pair), folder / "out.gguf", **options)
    field = gguf.GGUFReader(folder / "out.gguf").get_field("general.architecture")
    return report, field and field.contents(), read_tensors(folder / "out.gguf")


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize(("stored", "wanted"), [("BF16", None), ("F16", "Q8_0")])
def test_only_linear_layers_are_packed(tmp_path, family, stored, wanted):
    architecture, linear, plain = CASES[family]
    shapes = DENOISERS[family]() | {f"{linear}.weight": (96, 32)}
    weights = random_weights(shapes).items()
    if stored == "F16":
        model = write_gguf(tmp_path / "model.gguf", {name: (values, stored) for name, values in weights}, architecture)
    else:
        tensors = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights}
        model = write_safetensors(tmp_path / "model.safetensors", under("model.diffusion_model.", tensors))

    _, written, result = converted(tmp_path, model, shapes, type=wanted)

    result = {name.removeprefix("model.diffusion_model."): tensor for name, tensor in result.items()}
    assert written == architecture
    assert result[f"{linear}.weight"].type == (wanted or stored)
    assert {result[name].type for name in plain} == {"F16" if stored == "F16" else "F32"}
    assert {name: tensor.values.shape for name, tensor in result.items()} == shapes


@pytest.mark.parametrize("family", [family for family in DENOISERS if family not in CASES])
def test_every_family_gets_an_architecture_that_the_loader_accepts(tmp_path, family):
    shapes = {name: shape for name, shape in DENOISERS[family]().items() if not name.startswith("output_blocks.")}
    shapes |= {"encoder.lyric_encoder.embed_tokens.weight": (4, 8)}  # ACE-Step's
    model = write_safetensors(tmp_path / "model.safetensors", random_weights(shapes))

    report, architecture, _ = converted(tmp_path, model, shapes)

    assert architecture in ACCEPTED
    assert not any("ComfyUI-GGUF" in warning for warning in report.warnings)


def test_diffusers_names_are_a_warning(tmp_path):
    shapes = {"single_transformer_blocks.0.attn.to_q.weight": (32, 32)}
    report, _, _ = converted(tmp_path, write_safetensors(tmp_path / "flux.safetensors", random_weights(shapes)), shapes)

    assert any("needs the original ones" in warning for warning in report.warnings)
