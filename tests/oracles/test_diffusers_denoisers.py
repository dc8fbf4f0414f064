"""Merging commutes with diffusers' own checkpoint conversion, judged by the models' outputs."""

import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import NamedTuple

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.loaders import lora_conversion_utils as adapter_converters
from diffusers.loaders import single_file_utils as converters

from lorabake import apply_lora
from support import diffusion_models as models
from support import recent_denoisers as recent
from support.diffusion_adapters import adapt_everything, assert_changed_by, assert_same_effect, merge
from support.diffusion_models import HEAD, POOLED, TEXT, WIDTH, random_weights, under
from support.files import lora_pair, normal, read_tensors, write_safetensors
from support.merging import hf_folder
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
    reshaped: str = "$^"  # the ending of a parameter that conversion gives another shape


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


def renaming(*rules):
    """A converter for a family that diffusers converts only by a script: pairs of an expression and its replacement.

    A replacement with `{}` cuts the tensor into q, k and v.
    """

    def convert(state):
        result = {}
        for name, tensor in state.items():
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            parts = zip("qkv", tensor.chunk(3), strict=True) if "{}" in name else [("", tensor)]
            result |= {name.format(part): values for part, values in parts}
        return result

    return convert


def hunyuan_video_15(state):
    """Its predecessor's converter, once q, k and v are fused, and the names that differ from that model's."""
    for name in [name for name in state if re.search(r"_attn_q\.", name)]:
        state[name.replace("_q.", "_qkv.")] = torch.cat([state.pop(name.replace("_q.", f"_{x}.")) for x in "qkv"])
    return renaming(
        ("^time_text_embed", "time_embed"),
        ("cond_type_embedding", "cond_type_embed"),
        ("byt5_in.layernorm", "context_embedder_2.norm"),
        ("byt5_in.net.0.proj", "byt5_in.fc1"),
        ("byt5_in.net.2", "byt5_in.fc2"),
        ("byt5_in.fc", "context_embedder_2.linear_"),
        *zip(
            (f"vision_in.proj.{number}" for number in "0134"),
            (f"image_embedder.{leaf}" for leaf in ("norm_in", "linear_1", "linear_2", "norm_out")),
            strict=True,
        ),
    )(converters.convert_hunyuan_video_transformer_to_diffusers(state))


def unconverted(model, config, inputs):
    """Of a family whose original names are diffusers'."""

    def shapes():
        return {name: tuple(tensor.shape) for name, tensor in model(**config).state_dict().items()}

    return Case(shapes, dict, model, config, inputs, prefix="")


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
LTX_CONFIG = HEADS | {"in_channels": 8, "out_channels": 8, "num_layers": 1, "cross_attention_dim": WIDTH}
LTX_CONFIG |= {"caption_channels": TEXT}
LTX_INPUTS = TEXT_INPUTS | {"hidden_states": noise(1, 6, 8), "num_frames": 1, "height": 2, "width": 3}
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
    "MiniMax H3": Case(
        recent.minimax_h3,
        lambda state: converters.convert_minimax_h3_transformer_checkpoint_to_diffusers(state, {}),
        diffusers.MiniMaxH3Transformer3DModel,
        {"num_attention_heads": 3, "attention_head_dim": HEAD, "hidden_size": WIDTH, "num_layers": 1, "ffn_dim": 48}
        | {"num_refiner_layers": 1, "in_channels": 4, "audio_in_channels": 8, "text_dim": TEXT, "rope_freq_dim": 2}
        | {"time_embed_hidden_dim": WIDTH, "time_embed_dim": 24},
        TEXT_INPUTS
        | {"hidden_states": noise(1, 4, 16), "audio_hidden_states": noise(1, 2, 8), "position_ids": noise(11, 3)}
        | {
            "timestep_indices": torch.zeros(11, dtype=torch.long),
            "token_tags": torch.tensor([1] * 5 + [0] * 4 + [2] * 2),
        }
        | dict(zip(("text_indices", "video_indices", "audio_indices"), torch.arange(11).split([5, 4, 2]), strict=True)),
        prefix="",
    ),
    "LTX-Video": Case(
        recent.ltx_video,
        converters.convert_ltx_transformer_checkpoint_to_diffusers,
        diffusers.LTXVideoTransformer3DModel,
        LTX_CONFIG,
        LTX_INPUTS | MASK,
    ),
    "LTX-2": Case(
        recent.ltx2,
        converters.convert_ltx2_transformer_to_diffusers,
        diffusers.LTX2VideoTransformer3DModel,
        LTX_CONFIG
        | {"audio_in_channels": 8, "audio_out_channels": 8, "audio_cross_attention_dim": HEAD}
        | {"audio_num_attention_heads": 2, "audio_attention_head_dim": HEAD // 2},
        LTX_INPUTS
        | {"audio_hidden_states": noise(1, 3, 8), "audio_encoder_hidden_states": noise(1, 5, TEXT)}
        | {"audio_num_frames": 3},
    ),
    "Krea 2": Case(
        recent.krea2,
        converters.convert_krea2_transformer_checkpoint_to_diffusers,
        diffusers.Krea2Transformer2DModel,
        HEADS
        | {"in_channels": 8, "num_layers": 1, "num_key_value_heads": 1, "intermediate_size": 48, "axes_dims_rope": ROPE}
        | {"text_hidden_dim": HEAD, "num_text_layers": 3, "text_num_attention_heads": 1, "text_num_key_value_heads": 1}
        | {"text_intermediate_size": 48, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
        TEXT_INPUTS
        | {
            "hidden_states": noise(1, 6, 8),
            "encoder_hidden_states": noise(1, 5, 3, HEAD),
            "position_ids": noise(11, 3),
        },
        reshaped=r"(\.mod\.lin|\d\.scale_shift_table)$",
    ),
    "FLUX.3": Case(
        recent.flux3,
        converters.convert_flux3_transformer_checkpoint_to_diffusers,
        diffusers.Flux3Transformer2DModel,
        FLUX_CONFIG
        | {"num_layers": 1, "num_single_layers": 1, "cond_in_channels": 8, "axes_dims_rope": (4, 4, 4, 4)}
        | {"flow_map": True},
        FLUX_INPUTS
        | {"img_ids": noise(6, 4), "txt_ids": noise(5, 4), "target_timestep": torch.tensor([0.1])}
        | {"image_cond_hidden_states": noise(1, 3, 8), "image_cond_ids": noise(3, 4)},
        prefix="",
    ),
    "Anima": Case(
        recent.cosmos,
        converters.convert_cosmos_transformer_checkpoint_to_diffusers,
        diffusers.CosmosTransformer3DModel,
        HEADS
        | {"in_channels": 4, "out_channels": 4, "num_layers": 1, "text_embed_dim": TEXT, "adaln_lora_dim": 8}
        | {"concat_padding_mask": False, "extra_pos_embed_type": None},
        TEXT_INPUTS | VIDEO,
        prefix="net.",
    ),
    "Ideogram 4": Case(
        recent.ideogram4,
        renaming((r"attention\.qkv", "attention.to_{}"), (r"attention\.o\.", "attention.to_out.0.")),
        diffusers.Ideogram4Transformer2DModel,
        HEADS
        | {"in_channels": 8, "num_layers": 1, "intermediate_size": 48, "adaln_dim": 8, "llm_features_dim": TEXT}
        | {"mrope_section": (4, 2, 2)},
        TEXT_INPUTS
        | {"hidden_states": noise(1, 5, 8), "position_ids": torch.arange(15).view(1, 5, 3)}
        | {"segment_ids": torch.ones(1, 5, dtype=torch.long), "indicator": torch.tensor([[3, 3, 2, 2, 2]])},
        prefix="",
    ),
    "AuraFlow": Case(
        recent.aura_flow,
        lambda state: converters.convert_auraflow_transformer_checkpoint_to_diffusers(renaming(("^model.", ""))(state)),
        diffusers.AuraFlowTransformer2DModel,
        HEADS
        | {"sample_size": 4, "num_mmdit_layers": 1, "num_single_dit_layers": 1, "pos_embed_max_size": 16}
        | {"joint_attention_dim": TEXT, "caption_projection_dim": WIDTH},
        TEXT_INPUTS | IMAGE,
        prefix="model.",
    ),
    "ACE-Step 1.5": Case(
        recent.ace_step_15,
        renaming(
            ("^decoder.", ""),
            (r"\.([qkv])_proj", r".to_\1"),
            (r"\.o_proj", ".to_out.0"),
            (r"\.([qk])_norm", r".norm_\1"),
            (r"^(proj_in|proj_out)\.1", r"\1_conv"),
        ),
        diffusers.AceStepTransformer1DModel,
        {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"num_key_value_heads": 1, "head_dim": HEAD, "in_channels": 12, "audio_acoustic_hidden_dim": 4},
        TEXT_INPUTS
        | {"hidden_states": noise(1, 6, 4), "context_latents": noise(1, 6, 8), "timestep_r": torch.tensor([0.1])}
        | {"encoder_hidden_states": noise(1, 5, WIDTH)},
        prefix="",
    ),
    "HunyuanVideo 1.5": Case(
        lambda: recent.hunyuan_video_15(glyphs=2048),
        hunyuan_video_15,
        diffusers.HunyuanVideo15Transformer3DModel,
        HEADS
        | {"in_channels": 4, "out_channels": 4, "num_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": ROPE}
        | {"text_embed_dim": TEXT, "text_embed_2_dim": 8, "image_embed_dim": POOLED},
        TEXT_INPUTS
        | VIDEO
        | MASK
        | {"encoder_hidden_states_2": noise(1, 5, 8), "encoder_attention_mask_2": torch.ones(1, 5)}
        | {"image_embeds": noise(1, 3, POOLED)},
        prefix="",
    ),
    "HiDream": unconverted(
        diffusers.HiDreamImageTransformer2DModel,
        HEADS
        | {"patch_size": 2, "in_channels": 4, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": ROPE}
        | {"caption_channels": [TEXT, TEXT], "text_emb_dim": POOLED, "max_resolution": (4, 4), "llama_layers": (0, 1)},
        IMAGE
        | {"timesteps": torch.tensor([300]), "pooled_embeds": noise(1, POOLED)}
        | {"encoder_hidden_states_t5": noise(1, 5, TEXT), "encoder_hidden_states_llama3": noise(2, 1, 5, TEXT)},
    ),
    "ERNIE-Image": unconverted(
        diffusers.ErnieImageTransformer2DModel,
        {"hidden_size": WIDTH, "num_attention_heads": 2, "num_layers": 1, "ffn_hidden_size": 48, "in_channels": 4}
        | {"out_channels": 4, "text_in_dim": TEXT, "rope_axes_dim": ROPE},
        IMAGE | {"timestep": torch.tensor([0.3]), "text_bth": noise(1, 5, TEXT), "text_lens": torch.tensor([5])},
    ),
    "Kandinsky 5": unconverted(
        diffusers.Kandinsky5Transformer3DModel,
        {"in_text_dim": TEXT, "in_text_dim2": POOLED, "time_dim": 8, "model_dim": WIDTH, "ff_dim": 48}
        | {"num_text_blocks": 1, "num_visual_blocks": 1, "axes_dims": ROPE},
        TEXT_INPUTS
        | POOLED_INPUTS
        | {"hidden_states": noise(1, 2, 4, 4, 4), "visual_rope_pos": [torch.arange(2)] * 3}
        | {"text_rope_pos": torch.arange(5)},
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


def adapt_all_but(reshaped, shapes, prefix):
    """As `adapt_everything`, with no change to the parameters that match."""
    kept = {name: shape for name, shape in shapes.items() if not re.search(reshaped, name)}
    adapter, changes = adapt_everything(kept, prefix)
    return adapter, dict.fromkeys(shapes, 0) | changes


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
    adapter, changes = adapt_all_but(case.reshaped, case.shapes(), "lora_unet_")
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
    adapter, changes = adapt_all_but(case.reshaped, {name: each.shape for name, each in base.items()}, "transformer.")

    merged = converted(case, values_of(merge(tmp_path, original, adapter)[1]))

    for name, values in base.items():
        np.testing.assert_allclose(merged[name], values + changes[name], rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("family", "converter", "prefix", "layers"),
    [
        ("MiniMax H3", "minimax_h3", "diffusion_model.", ""),
        ("LTX-2", "ltx2", "diffusion_model.", ""),
        ("Krea 2", "krea2", "diffusion_model.", ""),
        ("FLUX.3", "flux3", "diffusion_model.", "blocks"),
        ("Anima", "anima", "diffusion_model.", ""),
        ("Ideogram 4", "ideogram4", "conditional_transformer.", "layers"),
        ("ACE-Step 1.5", "ace_step", "base_model.model.", "layers"),
    ],
)
def test_trainer_s_adapter_changes_what_diffusers_makes_of_it(tmp_path, family, converter, prefix, layers):
    case, adapter = CASES[family], {}
    for seed, (name, shape) in enumerate(case.shapes().items()):
        if len(shape) == 2 and layers in name and name.endswith(".weight"):
            adapter |= lora_pair(prefix + name.removeprefix("decoder.").removesuffix(".weight"), *shape, seed=seed)[0]
    base = converted(case, under(case.prefix, random_weights(case.shapes())))

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, changes_in_diffusers(converter, adapter))


def changes_in_diffusers(converter, adapter):
    pairs = getattr(adapter_converters, f"_convert_non_diffusers_{converter}_lora_to_diffusers")(as_torch(adapter))
    return {
        key.removeprefix("transformer.").replace(".lora_B", ""): (up @ pairs[key.replace("lora_B", "lora_A")]).numpy()
        for key, up in pairs.items()
        if "lora_B" in key
    }


def test_minimax_h3_s_order_of_heads_is_diffusers(tmp_path):
    config = {"_class_name": "MiniMaxH3DiTModel", "num_attention_heads": 2, "attention_head_dim": 128}
    weights = random_weights(recent.minimax_h3(head=128, heads=2))
    official = hf_folder(tmp_path / "official", 2, tensors=weights, **config)
    suffixes = ("lora_A.default.weight", "lora_B.default.weight")
    by_head, _ = lora_pair("blocks.0.attn.qkv_proj", 768, WIDTH, suffixes=suffixes)
    stacked, _ = lora_pair("token_refiner.blocks.0.attn.qkv_proj", 768, WIDTH, seed=1)
    adapters = [write_safetensors(tmp_path / f"{n}.safetensors", each) for n, each in enumerate([by_head, stacked])]
    name_map = {"version": 1, "substring": {"qkv_by_head": "qkv_diffsynth"}}

    apply_lora(official, adapters, tmp_path / "merged", name_map=name_map)

    def in_diffusers(state):
        convert = converters.convert_minimax_h3_transformer_checkpoint_to_diffusers
        return convert(as_torch(state), config, qkv_layout="interleaved")

    shards = map(read_tensors, (tmp_path / "merged").glob("*.safetensors"))
    merged = in_diffusers(values_of({name: tensor for shard in shards for name, tensor in shard.items()}))
    changes = changes_in_diffusers("minimax_h3", by_head) | changes_in_diffusers("minimax_h3", stacked)
    assert len(changes) == 6
    for name, values in in_diffusers(weights).items():
        np.testing.assert_allclose(merged[name], values.numpy() + changes.get(name, 0), rtol=0, atol=1e-6, err_msg=name)
