"""Each trainer's keys land on the right rows of the right tensor."""

import numpy as np
import pytest

from lorabake import LorabakeError
from support import diffusion_models as models
from support.diffusion_adapters import KOHYA_SUFFIXES, adapt_everything, assert_changed_by, merge
from support.diffusion_models import WIDTH as H
from support.diffusion_models import layer, random_weights, under
from support.files import in_rows, lora_pair, normal, write_peft

PEFT = ("lora_A.weight", "lora_B.weight")
DOWN_UP = ("down.weight", "up.weight")
UNET_ATTENTION = "down_blocks.1.attentions.0.transformer_blocks.0.attn1"
STORED_ATTENTION = "input_blocks.4.1.transformer_blocks.0.attn1"
IMAGE_QKV = "double_blocks.1.img_attn.qkv"

UNET_PART = layer(f"{STORED_ATTENTION}.to_q", H, H) | layer(f"{STORED_ATTENTION}.to_out.0", H, H)

# The module as the adapter names it, its suffixes, the stored module and, for Flux, the first row and the row count.
UNET_KEYS = [
    ("lora_unet_" + UNET_ATTENTION.replace(".", "_") + "_to_q", KOHYA_SUFFIXES, "to_q"),
    ("lora_unet_" + STORED_ATTENTION.replace(".", "_") + "_to_out_0", KOHYA_SUFFIXES, "to_out.0"),
    (f"unet.{UNET_ATTENTION}.processor.to_q_lora", DOWN_UP, "to_q"),
    (f"{UNET_ATTENTION}.processor.to_out_lora", DOWN_UP, "to_out.0"),
    (f"unet.{UNET_ATTENTION}.to_q", ("lora.down.weight", "lora.up.weight"), "to_q"),
    (f"unet.{UNET_ATTENTION}.to_out.0", PEFT, "to_out.0"),
    (f"diffusion_model.{STORED_ATTENTION}.to_q", KOHYA_SUFFIXES, "to_q"),
    (f"model.diffusion_model.{STORED_ATTENTION}.to_q", KOHYA_SUFFIXES, "to_q"),
]
FLUX_KEYS = [
    ("lora_unet_double_blocks_1_img_attn_qkv", KOHYA_SUFFIXES, IMAGE_QKV, 0, 3 * H),
    ("lora_transformer_transformer_blocks_1_attn_to_k", KOHYA_SUFFIXES, IMAGE_QKV, H, H),
    ("lycoris_transformer_blocks_1_attn_to_v", KOHYA_SUFFIXES, IMAGE_QKV, 2 * H, H),
    ("transformer.transformer_blocks.1.attn.add_v_proj", PEFT, "double_blocks.1.txt_attn.qkv", 2 * H, H),
    ("transformer.single_transformer_blocks.0.proj_mlp", PEFT, "single_blocks.0.linear1", 3 * H, 4 * H),
    ("transformer.single_transformer_blocks.0.proj_out", PEFT, "single_blocks.0.linear2", 0, H),
    ("transformer.proj_out", PEFT, "final_layer.linear", 0, 8),
    ("transformer_blocks.1.attn.to_k", ("lora_A.default.weight", "lora_B.default.weight"), IMAGE_QKV, H, H),
    (f"diffusion_model.{IMAGE_QKV}", PEFT, IMAGE_QKV, 0, 3 * H),
    ("diffusion_model.transformer_blocks.1.attn.to_k", PEFT, IMAGE_QKV, H, H),
    ("diffusion_model.single_blocks.1.linear1_qkv", KOHYA_SUFFIXES, "single_blocks.1.linear1", 0, 3 * H),
    ("double_blocks.1.processor.qkv_lora1", DOWN_UP, IMAGE_QKV, 0, 3 * H),
    ("double_blocks.1.processor.qkv_lora2", DOWN_UP, "double_blocks.1.txt_attn.qkv", 0, 3 * H),
    ("double_blocks.0.processor.proj_lora1", DOWN_UP, "double_blocks.0.img_attn.proj", 0, H),
    ("double_blocks.0.processor.proj_lora2", DOWN_UP, "double_blocks.0.txt_attn.proj", 0, H),
    ("single_blocks.1.processor.qkv_lora", DOWN_UP, "single_blocks.1.linear1", 0, 3 * H),
    ("single_blocks.1.processor.proj_lora", DOWN_UP, "single_blocks.1.linear2", 0, H),
    ("transformer.transformer_blocks.1.attn.to_qkv", PEFT, IMAGE_QKV, 0, 3 * H),
]
KEYS = [
    *((lambda: UNET_PART, key, ends, f"{STORED_ATTENTION}.{leaf}", 0, H) for key, ends, leaf in UNET_KEYS),
    *((models.flux1, *entry) for entry in FLUX_KEYS),
    (models.wan, "lora_unet__blocks_0_cross_attn_k", KOHYA_SUFFIXES, "blocks.0.cross_attn.k", 0, H),
    (models.z_image, "diffusion_model.layers.0.attention.to_v", PEFT, "layers.0.attention.qkv", 2 * H, H),
    (models.lumina2, "transformer.layers.0.attn.to_v", PEFT, "layers.0.attention.qkv", H + 16, 16),
    (models.hunyuan_video, "diffusion_model.double_blocks.0.img_mlp.2", PEFT, "double_blocks.0.img_mlp.fc2", 0, H),
    (models.hunyuan_video, "diffusion_model.time_in.in_layer", PEFT, "time_in.mlp.0", 0, H),
]


@pytest.mark.parametrize(("shapes", "module", "suffixes", "stored", "start", "rows"), KEYS, ids=[k[1] for k in KEYS])
def test_key_lands_on_its_rows(tmp_path, shapes, module, suffixes, stored, start, rows):
    base = under("model.diffusion_model.", random_weights(shapes()))
    name = f"model.diffusion_model.{stored}.weight"
    adapter, change = lora_pair(module, rows, base[name].shape[1], suffixes=suffixes)

    _, merged = merge(tmp_path, base, adapter)

    assert_changed_by(merged, base, {name: in_rows(change, start, base[name].shape[0])})


def test_peft_folder_on_a_model_in_original_names(tmp_path):
    base = random_weights(models.flux1())
    pair, change = lora_pair("transformer_blocks.1.attn.to_k", H, H)

    _, merged = merge(tmp_path, base, write_peft(tmp_path / "peft", pair, r=4, lora_alpha=8))

    assert_changed_by(merged, base, {f"{IMAGE_QKV}.weight": in_rows(2 * change, H, 3 * H)})


@pytest.mark.parametrize("family", models.DENOISERS)
def test_every_parameter_is_reached_by_its_flattened_name(tmp_path, family):
    shapes = models.DENOISERS[family]()
    base = random_weights(shapes)
    adapter, changes = adapt_everything(shapes, "lora_unet_")

    assert_changed_by(merge(tmp_path, base, adapter)[1], base, changes)


def test_split_key_changes_only_its_rows_of_a_lone_fused_weight(tmp_path):
    base = {"double_blocks.0.img_attn.qkv.weight": normal(0, 96, 32)}
    adapter, change = lora_pair("transformer.transformer_blocks.0.attn.to_k", 32, 32)

    merged = merge(tmp_path, base, adapter)[1]["double_blocks.0.img_attn.qkv.weight"].values

    (before,) = base.values()
    assert np.flatnonzero((merged != before).any(axis=1)).tolist() == list(range(32, 64))
    np.testing.assert_allclose(merged[32:64] - before[32:64], change, atol=1e-7)


def test_parts_may_be_missing_and_differ_in_rank_and_alpha(tmp_path):
    base = random_weights(models.flux1())
    block = "transformer.single_transformer_blocks.1"
    value, value_change = lora_pair(f"{block}.attn.to_v", H, H, rank=1, seed=1)
    mlp, mlp_change = lora_pair(f"{block}.proj_mlp", 4 * H, H, rank=6, seed=2)
    bias = normal(3, H)
    extras = {f"{block}.attn.to_v.alpha": np.float32(2), f"{block}.proj_mlp.alpha": np.float32(3)}

    _, merged = merge(tmp_path, base, value | mlp | extras | {f"{block}.attn.to_k.diff_b": bias})

    changes = {"weight": np.vstack([np.zeros((2 * H, H)), 2 * value_change, 0.5 * mlp_change])}
    assert_changed_by(merged, base, under("single_blocks.1.linear1.", changes, {"bias": in_rows(bias, H, 7 * H)}))


def test_fused_and_split_keys_of_one_weight_add_up(tmp_path):
    base = random_weights(layer(IMAGE_QKV, 3 * H, H))
    whole, whole_change = lora_pair(IMAGE_QKV, 3 * H, H, seed=1)
    part, part_change = lora_pair("transformer_blocks.1.attn.to_v", H, H, seed=2)

    _, merged = merge(tmp_path, base, whole | part)

    assert_changed_by(merged, base, {f"{IMAGE_QKV}.weight": whole_change + in_rows(part_change, 2 * H, 3 * H)})


ATTENTION = "transformer_blocks.0.attn."


@pytest.mark.parametrize(
    ("shapes", "path", "packed", "parts"),
    [
        (models.qwen_image, ATTENTION, "to_qkv", ["to_q", "to_k", "to_v"]),
        (models.qwen_image, ATTENTION, "add_kv_proj", ["add_q_proj", "add_k_proj", "add_v_proj"]),
        (models.z_image, "layers.0.feed_forward.", "w13", ["w1", "w3"]),
        (models.wan, "blocks.0.", "attn1.to_qkv", ["self_attn.q", "self_attn.k", "self_attn.v"]),
    ],
)
def test_packed_key_is_cut_over_separate_tensors(tmp_path, shapes, path, packed, parts):
    base = random_weights(shapes())
    names = [f"{path}{part}.weight" for part in parts]
    adapter, change = lora_pair(f"transformer.{path}{packed}", sum(len(base[name]) for name in names), H)

    _, merged = merge(tmp_path, base, adapter)

    assert_changed_by(merged, base, dict(zip(names, np.split(change, len(names)), strict=True)))


def test_fused_key_with_bias_on_a_model_in_diffusers_names(tmp_path):
    rows = {"attn.to_q": H, "attn.to_k": H, "attn.to_v": H, "proj_mlp": 4 * H}
    block = "single_transformer_blocks.0."
    base = random_weights(under(block, *(layer(part, count, H) for part, count in rows.items())))
    adapter, changes = adapt_everything(layer("single_blocks.0.linear1", 7 * H, H), "lora_unet_")

    _, merged = merge(tmp_path, base, adapter)

    expected = {
        f"{block}{part}.{kind}": piece
        for kind in ("weight", "bias")
        for part, piece in zip(
            rows, np.split(changes[f"single_blocks.0.linear1.{kind}"], [H, 2 * H, 3 * H]), strict=True
        )
    }
    assert_changed_by(merged, base, expected)


def test_fused_key_is_refused_if_the_model_lacks_a_part(tmp_path):
    base = random_weights(layer(f"{ATTENTION}to_q", H, H) | layer(f"{ATTENTION}to_v", H, H))

    with pytest.raises(LorabakeError, match="to_qkv"):
        merge(tmp_path, base, lora_pair(f"{ATTENTION}to_qkv", 2 * H, H)[0])


@pytest.mark.parametrize(
    ("shapes", "module", "stored", "is_swapped"),
    [
        (models.flux1, "norm_out.linear", "final_layer.adaLN_modulation.1", True),
        (models.flux1, "final_layer.adaLN_modulation.1", "final_layer.adaLN_modulation.1", False),
        (
            models.sd3,
            "transformer_blocks.1.norm1_context.linear",
            "joint_blocks.1.context_block.adaLN_modulation.1",
            True,
        ),
        (
            models.sd3,
            "transformer_blocks.0.norm1_context.linear",
            "joint_blocks.0.context_block.adaLN_modulation.1",
            False,
        ),
        (models.qwen_image, "norm_out.linear", "norm_out.linear", False),
    ],
)
def test_halves_are_swapped_where_the_namings_differ(tmp_path, shapes, module, stored, is_swapped):
    base = random_weights(shapes())
    rows = len(base[f"{stored}.bias"])
    adapter, changes = adapt_everything(layer(module, rows, H), "transformer.")

    _, merged = merge(tmp_path, base, adapter)

    shift = rows // 2 if is_swapped else 0
    expected = {f"{stored}.{kind}": np.roll(changes[f"{module}.{kind}"], shift, axis=0) for kind in ("weight", "bias")}
    assert_changed_by(merged, base, expected)


def test_underscores_inside_a_name_survive_flattening(tmp_path):
    base = {"layers.0.feed_forward.w1.weight": normal(0, 64, 32)}
    first, second = normal(1, 4, 4, deviation=0.1), normal(2, 16, 8, deviation=0.1)
    adapter = under("lora_unet_layers_0_feed_forward_w1.", {"lokr_w1": first, "lokr_w2": second})

    _, merged = merge(tmp_path, base, adapter)

    assert_changed_by(merged, base, {"layers.0.feed_forward.w1.weight": np.kron(first, second)})


@pytest.mark.parametrize(
    ("modulation", "norm"),
    [("blocks.0.modulation", "blocks.0.norm3"), ("blocks.0.scale_shift_table", "blocks.0.norm2")],
)
def test_wan_differences_reach_modulation_weight_and_bias(tmp_path, modulation, norm):
    base = random_weights({modulation: (1, 6, 32)} | layer(norm, 32) | layer("blocks.0.ffn.net.0.proj", 48, 32))
    changes = {modulation: normal(1, 1, 6, 32), f"{norm}.weight": normal(2, 32), f"{norm}.bias": normal(3, 32)}
    adapter = dict(zip(["diff_m", "norm3.diff", "norm3.diff_b"], changes.values(), strict=True))

    _, merged = merge(tmp_path, base, under("diffusion_model.blocks.0.", adapter))

    assert_changed_by(merged, base, changes)


@pytest.mark.parametrize("stored_ending", ["scale", "weight"])
def test_flux_control_widens_the_input_and_replaces_norms(tmp_path, stored_ending):
    norm = "single_blocks.0.norm.key_norm"
    base = random_weights(layer("img_in", H, 8) | {f"{norm}.{stored_ending}": (16,)})
    pair, change = lora_pair("img_in", H, 16)
    bias, scale = normal(1, H), normal(2, 16, deviation=1)

    _, merged = merge(tmp_path, base, pair | {"img_in.lora_B.bias": bias, f"{norm}.scale": scale})

    widened = np.pad(base["img_in.weight"], [(0, 0), (0, 8)])
    np.testing.assert_allclose(merged["img_in.weight"].values, widened + change, atol=1e-6)
    np.testing.assert_allclose(merged["img_in.bias"].values, base["img_in.bias"] + bias, atol=1e-6)
    np.testing.assert_allclose(merged[f"{norm}.{stored_ending}"].values, scale, atol=1e-6)


@pytest.mark.parametrize(("shapes", "module"), [(models.flux1, "txt_in"), (models.flux2, "img_in")])
def test_no_other_layer_is_widened(tmp_path, shapes, module):
    with pytest.raises(LorabakeError) as refusal:
        merge(tmp_path, random_weights(shapes()), lora_pair(module, H, 64)[0])

    assert refusal.value.code == "shape_mismatch"
