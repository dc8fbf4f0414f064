"""Merging commutes with diffusers' own checkpoint conversion, judged by the models' outputs."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import NamedTuple

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.loaders import single_file_utils as converters

from support import diffusion_models as models
from support.diffusion_adapters import adapt_everything, assert_same_effect, merge
from support.diffusion_models import HEAD, POOLED, TEXT, WIDTH, random_weights, under
from support.files import normal
from support.tiny_transformers import as_torch

PREFIX = "model.diffusion_model."


def with_sizes(function, sizes):
    """A converter with the real model's widths, which it has written into its code, replaced by ours."""

    def replaced(code):
        constants = [
            replaced(each) if isinstance(each, CodeType) else sizes.get(each, each) if type(each) is int else each
            for each in code.co_consts
        ]
        return code.replace(co_consts=tuple(constants))

    return FunctionType(replaced(function.__code__), function.__globals__)


def noise(*shape):
    return torch.from_numpy(normal(shape, *shape, deviation=1))


class Case(NamedTuple):
    shapes: Callable
    convert: Callable
    model: type
    config: dict
    inputs: dict
    prefix: str = PREFIX


def unet_case(shapes, widths, depths, context, extra_inputs=None, **config):
    config = {
        "block_out_channels": widths,
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in reversed(depths)],
        "transformer_layers_per_block": [max(depth, 1) for depth in depths],
        "cross_attention_dim": context,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "layers_per_block": 2,
    } | config
    inputs = {"sample": noise(1, 4, 16, 16), "timestep": 300, "encoder_hidden_states": noise(1, 5, context)}
    return Case(
        shapes,
        lambda state: converters.convert_ldm_unet_checkpoint(state, config),
        diffusers.UNet2DConditionModel,
        config,
        inputs | (extra_inputs or {}),
    )


HEADS = {"attention_head_dim": HEAD, "num_attention_heads": WIDTH // HEAD}
TEXT_INPUTS = {"encoder_hidden_states": noise(1, 5, TEXT), "timestep": torch.tensor([0.3])}
POOLED_INPUTS = {"pooled_projections": noise(1, POOLED)}
GUIDANCE = {"guidance": torch.tensor([0.2])}
MASK = {"encoder_attention_mask": torch.ones(1, 5, dtype=torch.bool)}
IMAGE, VIDEO = {"hidden_states": noise(1, 4, 4, 4)}, {"hidden_states": noise(1, 4, 2, 4, 4)}
ROPE = (4, 6, 6)
FLUX_CONFIG = HEADS | {"in_channels": 8, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": TEXT}
FLUX_CONFIG |= {"axes_dims_rope": ROPE}
FLUX_INPUTS = TEXT_INPUTS | {"hidden_states": noise(1, 6, 8), "img_ids": noise(6, 3), "txt_ids": noise(5, 3)}
WAN_CONFIG = HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": TEXT, "ffn_dim": 48, "num_layers": 1}
REAL_WIDTH = {3072: WIDTH}

CASES = {
    "SD1": unet_case(models.sd1, (8, 16, 16, 16), (1, 1, 1, 0), 768),
    "SD2": unet_case(models.sd2, (8, 16), (1, 0), 1024, use_linear_projection=True, layers_per_block=1),
    "SDXL": unet_case(
        models.sdxl,
        (8, 16, 16),
        (0, 1, 2),
        2048,
        {"added_cond_kwargs": {"text_embeds": noise(1, POOLED), "time_ids": noise(1, 6)}},
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=POOLED + 6 * 4,
    ),
    "SD3": Case(
        models.sd3,
        converters.convert_sd3_transformer_checkpoint_to_diffusers,
        diffusers.SD3Transformer2DModel,
        HEADS
        | {"sample_size": 4, "in_channels": 4, "out_channels": 4, "num_layers": 2, "pos_embed_max_size": 4}
        | {"joint_attention_dim": TEXT, "caption_projection_dim": WIDTH, "pooled_projection_dim": POOLED}
        | {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        TEXT_INPUTS | POOLED_INPUTS | IMAGE,
    ),
    "Flux.1": Case(
        models.flux1,
        with_sizes(converters.convert_flux_transformer_checkpoint_to_diffusers, REAL_WIDTH),
        diffusers.FluxTransformer2DModel,
        FLUX_CONFIG | {"pooled_projection_dim": POOLED, "guidance_embeds": True},
        FLUX_INPUTS | POOLED_INPUTS | GUIDANCE,
    ),
    "Flux.2": Case(
        models.flux2,
        converters.convert_flux2_transformer_checkpoint_to_diffusers,
        diffusers.Flux2Transformer2DModel,
        FLUX_CONFIG,
        FLUX_INPUTS | GUIDANCE,
        prefix="",
    ),
    "Chroma": Case(
        models.chroma,
        with_sizes(converters.convert_chroma_transformer_checkpoint_to_diffusers, REAL_WIDTH),
        diffusers.ChromaTransformer2DModel,
        FLUX_CONFIG | {"approximator_num_channels": 16, "approximator_hidden_dim": 40, "approximator_layers": 1},
        FLUX_INPUTS,
        prefix="",
    ),
    "Wan": Case(
        models.wan,
        converters.convert_wan_transformer_to_diffusers,
        diffusers.WanTransformer3DModel,
        WAN_CONFIG | {"image_dim": POOLED, "added_kv_proj_dim": WIDTH},
        # It takes the last 512 tokens for the text.
        TEXT_INPUTS
        | VIDEO
        | {"encoder_hidden_states": noise(1, 512, TEXT), "encoder_hidden_states_image": noise(1, 3, POOLED)},
    ),
    "Wan VACE": Case(
        models.wan_vace,
        converters.convert_wan_transformer_to_diffusers,
        diffusers.WanVACETransformer3DModel,
        WAN_CONFIG | {"vace_layers": [0], "vace_in_channels": 6},
        TEXT_INPUTS | VIDEO | {"control_hidden_states": noise(1, 6, 2, 4, 4)},
        prefix="",
    ),
    "Qwen-Image": Case(
        models.qwen_image,
        dict,
        diffusers.QwenImageTransformer2DModel,
        HEADS
        | {"in_channels": 16, "out_channels": 4, "num_layers": 2, "joint_attention_dim": TEXT, "axes_dims_rope": ROPE},
        TEXT_INPUTS | {"hidden_states": noise(1, 6, 16), "img_shapes": [(1, 2, 3)]},
        prefix="",
    ),
    "Z-Image": Case(
        models.z_image,
        converters.convert_z_image_transformer_checkpoint_to_diffusers,
        diffusers.ZImageTransformer2DModel,
        {"in_channels": 4, "dim": WIDTH, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
        | {"cap_feat_dim": TEXT, "axes_dims": ROPE},
        {"x": [noise(4, 1, 4, 4)], "t": torch.tensor([0.3]), "cap_feats": [noise(5, TEXT)]},
    ),
    "Lumina2": Case(
        models.lumina2,
        with_sizes(converters.convert_lumina2_to_diffusers, {2304: WIDTH, 768: HEAD}),
        diffusers.Lumina2Transformer2DModel,
        {"in_channels": 4, "hidden_size": WIDTH, "num_layers": 1, "num_refiner_layers": 1, "multiple_of": 8}
        | {"num_attention_heads": 2, "num_kv_heads": 1, "cap_feat_dim": TEXT, "axes_dim_rope": ROPE},
        TEXT_INPUTS | IMAGE | MASK,
        prefix="",
    ),
    "HunyuanVideo": Case(
        models.hunyuan_video,
        with_sizes(converters.convert_hunyuan_video_transformer_to_diffusers, REAL_WIDTH),
        diffusers.HunyuanVideoTransformer3DModel,
        HEADS
        | {"in_channels": 4, "out_channels": 4, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
        | {"text_embed_dim": TEXT, "pooled_projection_dim": POOLED, "rope_axes_dim": ROPE},
        TEXT_INPUTS | POOLED_INPUTS | GUIDANCE | VIDEO | MASK,
        prefix="",
    ),
}
each_family = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def values_of(stored):
    return {name: tensor.values for name, tensor in stored.items()}


def converted(case, original):
    return {name: tensor.numpy() for name, tensor in case.convert(as_torch(original)).items()}


def load(case, state):
    model = case.model(**case.config).eval()
    model.load_state_dict(as_torch(state), strict=True)
    return model


def output_of(case, model):
    with torch.no_grad():
        return model(**case.inputs, return_dict=False)[0][0].numpy()


def train(model, **options):
    """A PEFT adapter on every linear and convolution layer, moved away from its neutral start."""
    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
    layers = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=3, target_modules=layers, **options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "magnitude" in name:
                parameter.add_(0.1 * torch.randn_like(parameter))


@each_family
@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_diffusers_adapter_on_original_model_equals_the_live_adapter(tmp_path, case, use_dora):
    original = under(case.prefix, random_weights(case.shapes()))
    model = load(case, converted(case, original))
    plain = output_of(case, model)
    train(model, use_dora=use_dora)
    model.save_lora_adapter(tmp_path)

    _, merged = merge(tmp_path, original, tmp_path / "pytorch_lora_weights.safetensors")

    actual = output_of(case, load(case, converted(case, values_of(merged))))
    assert_same_effect(actual, output_of(case, model), plain)


@each_family
def test_original_adapter_on_diffusers_model_equals_merging_before_converting(tmp_path, case):
    weights = random_weights(case.shapes())
    adapter, changes = adapt_everything(case.shapes(), "lora_unet_")
    base = converted(case, under(case.prefix, weights))
    expected = converted(case, under(case.prefix, {name: weights[name] + changes[name] for name in weights}))

    merged = values_of(merge(tmp_path, base, adapter)[1])

    for name, values in expected.items():
        np.testing.assert_allclose(merged[name], values, rtol=0, atol=1e-6, err_msg=name)
    assert_same_effect(*(output_of(case, load(case, state)) for state in (merged, expected, base)))


@each_family
def test_every_diffusers_parameter_is_found_in_the_original_model(tmp_path, case):
    original = under(case.prefix, random_weights(case.shapes()))
    base = converted(case, original)
    adapter, changes = adapt_everything({name: values.shape for name, values in base.items()}, "transformer.")

    merged = converted(case, values_of(merge(tmp_path, original, adapter)[1]))

    for name, values in base.items():
        np.testing.assert_allclose(merged[name], values + changes[name], rtol=0, atol=1e-6, err_msg=name)
