"""What image and video trainers save. Each expected change is that of the trainer's forward pass, in float64."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import lorabake
from lorabake._adapters import open_adapter
from support import command
from support.adapter_cases import Base
from support.diffusion_adapters import KOHYA_SUFFIXES
from support.files import lora_pair, normal, write_safetensors

ONETRAINER = {"ot_branch": "master", "ot_revision": "23df3832"}
SHAPES = {"proj.weight": (12, 24), "proj.bias": (12,), "conv.weight": (6, 8, 3, 1), "point.weight": (6, 8, 1, 1)}


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path, SHAPES)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "lora").mkdir()
    return tmp_path / "lora" / "ink.safetensors"


def kohya(module, rows, columns, alpha=None, **options):
    tensors, product = lora_pair(module, rows, columns, suffixes=KOHYA_SUFFIXES, deviation=0.1, **options)
    return tensors | ({} if alpha is None else {f"{module}.alpha": np.float32(alpha)}), product


def check_also_converted(base, path, changes):
    """The file that `convert` makes for the C library must mean the same."""
    base.check(path, changes)
    command.succeed("convert", "--lora", path, "-o", base.folder / "alone.safetensors", "--force")
    base.check(base.folder / "alone.safetensors", changes)


def write_advised_config(base, path, **changes):
    with pytest.raises(lorabake.LorabakeError) as raised:
        base.merge(path)
    assert raised.value.code == "invalid_config"
    config = json.loads(re.search(r"write one: (\{.*\}) gives scale 1", raised.value.message)[1])
    path.with_name("adapter_config.json").write_text(json.dumps(config | changes))
    return raised.value.message


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ({"ss_sd_scripts_commit_hash": "48d368fa", "ss_network_module": "networks.lora"}, "kohya's sd-scripts"),
        ({"ss_network_module": "networks.lora_wan"}, "musubi-tuner"),
        ({"ss_network_module": "musubi_tuner.networks.lokr"}, "musubi-tuner"),
        ({"software": '{"name": "ai-toolkit", "version": "0.12.26"}', "ss_output_name": "ink"}, "ai-toolkit"),
        (ONETRAINER, "OneTrainer"),
        ({"lycoris_config": '{"algo": "lora", "linear_dim": 4, "linear_alpha": 6}'}, "SimpleTuner"),
        ({"ss_network_module": "networks.lora"}, None),
    ],
)
def test_the_report_names_the_trainer(base, path, header, name):
    tensors, product = kohya("proj", 12, 24, alpha=6)
    base.check(write_safetensors(path, tensors, header), {"proj.weight": 1.5 * product})
    assert (base.report.adapters[0].trainer, list(base.report.warnings)) == (name, [])


# Alphas in the header


def test_a_plain_alpha_is_that_of_every_module(base, path):
    first, first_product = lora_pair("transformer.proj", 12, 24, rank=16)
    second, second_product = lora_pair("transformer.point", 6, 8, rank=2)
    write_safetensors(path, first | second, {"alpha": "1"})
    changes = {"proj.weight": first_product / 16, "point.weight": second_product[..., None, None] / 2}
    check_also_converted(base, path, changes)


def test_alpha_tensors_beat_a_plain_alpha(base, path):
    tensors, product = kohya("proj", 12, 24, alpha=6)
    base.check(write_safetensors(path, tensors, {"alpha": "1"}), {"proj.weight": 1.5 * product})


@pytest.mark.parametrize(
    ("header", "alpha"),
    [
        ({"lora_alpha": "10"}, 10),
        ({"network_alpha": "10.0", "network_dim": "4"}, 10),
        ({"lora_config": '{"r": 4, "lora_alpha": 10}'}, 10),
        ({"peft_config": '{"r": 4, "lora_alpha": 4, "use_rslora": true}'}, 8),
    ],
)
def test_a_config_decides_whether_a_recorded_alpha_was_folded(base, path, header, alpha):
    tensors, product = lora_pair("diffusion_model.proj", 12, 24)
    write_safetensors(path, tensors, header)
    assert f"by a lora_alpha of {alpha}," in write_advised_config(base, path)
    base.check(path, {"proj.weight": product})
    path.with_name("adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": alpha}))
    check_also_converted(base, path, {"proj.weight": alpha / 4 * product})


@pytest.mark.parametrize(
    "header",
    [
        {"lora_alpha": "4"},
        {"lora_alpha": "384", "lora_rank": "384"},  # resized since
        ONETRAINER | {"ot_config": '{"lora_rank": 4, "lora_alpha": 1.0}'},  # its diffusers format, with alpha folded
    ],
)
def test_a_header_that_leaves_no_doubt(base, path, header):
    tensors, product = lora_pair("transformer.proj", 12, 24)
    base.check(write_safetensors(path, tensors, header), {"proj.weight": product})
    assert not base.report.warnings


def test_a_recorded_scale_is_a_warning(base, path):
    tensors, product = lora_pair("proj", 12, 24)
    base.check(write_safetensors(path, tensors, {"lora_scale": "0.25"}), {"proj.weight": product})
    assert base.warns("lora_scale 0.25")


@pytest.mark.parametrize(
    "more",
    [
        {"proj.dora_scale": np.ones((12, 1), np.float32)},
        {"proj.diff_b": normal(1, 12)},
        lora_pair("point", 6, 8, rank=2)[0],
        kohya("point", 6, 8, alpha=4)[0],
    ],
    ids=["DoRA", "a difference", "two ranks", "a module with its alpha"],
)
def test_a_strength_is_not_advised_where_it_cannot_stand_for_alpha(base, path, more):
    base.merge(write_safetensors(path, lora_pair("proj", 12, 24)[0] | more, {"ss_network_alpha": "1"}))
    assert base.warns("an alpha tensor")
    assert not base.warns("multiply the strength")


def test_the_advised_strength_stands_for_alpha(base, path):
    tensors, product = lora_pair("proj", 12, 24)
    base.merge(write_safetensors(path, tensors, {"ss_network_alpha": "1"}))
    strength = float(re.search(r"multiply the strength by ([\d.]*\d)", base.report.warnings[0])[1])
    base.check(path, {"proj.weight": product / 4}, strength=strength)


@pytest.mark.parametrize("algorithm", ["LoRA", "LoHa", "LoKr"])
def test_the_config_that_is_advised_for_peft_s_keys_gives_scale_one(base, path, algorithm):
    first, second, up, down = normal(1, 12, 4), normal(2, 4, 24), normal(3, 12, 4), normal(4, 4, 24)
    tensors, change = {
        "LoRA": ({"lora_A.weight": down, "lora_B.weight": up}, up @ down),
        "LoHa": (
            {"hada_w1_a": 50 * first, "hada_w1_b": second, "hada_w2_a": up, "hada_w2_b": down},
            50 * (first @ second) * (up @ down),
        ),
        "LoKr": (
            {"lokr_w1": 50 * first[:2, :2], "lokr_w2_a": up[:6], "lokr_w2_b": down[:, :12]},
            np.kron(50 * first[:2, :2], up[:6] @ down[:, :12]),
        ),
    }[algorithm]
    write_safetensors(path, {f"base_model.model.proj.{suffix}": values for suffix, values in tensors.items()})
    write_advised_config(base, path)
    base.check(path, {"proj.weight": change})


# kohya's split_qkv

QKV, LINEAR1 = "lora_unet_double_blocks_0_img_attn_qkv", "lora_unet_single_blocks_0_linear1"
SPLIT_HEADER = {"ss_network_dim": "2", "ss_network_alpha": "3.0", "ss_network_args": '{"split_qkv": "True"}'}
PARTS = {
    QKV: {f"transformer_blocks.0.attn.to_{part}": 8 for part in "qkv"},
    LINEAR1: {
        **{f"single_transformer_blocks.0.attn.to_{part}": 8 for part in "qkv"},
        "single_transformer_blocks.0.proj_mlp": 32,
    },
}


def split_qkv(folder, names, alpha_of):
    """A Flux, a file with joined pairs of rank 2 and one ordinary pair, and the changes at alpha 3."""
    tensors, product = kohya("lora_unet_double_blocks_0_img_attn_proj", 8, 8, alpha=3, rank=2)
    own = "double_blocks.0.img_attn.proj" if names == "original" else "transformer_blocks.0.attn.to_out.0"
    changes = {f"{own}.weight": 1.5 * product}
    for module, fused in ((QKV, "double_blocks.0.img_attn.qkv"), (LINEAR1, "single_blocks.0.linear1")):
        sizes = PARTS[module]
        downs = [normal((1, part), 2, 8, deviation=0.1) for part in range(len(sizes))]
        ups = [normal((2, part), rows, 2, deviation=0.1) for part, rows in enumerate(sizes.values())]
        joined = np.block([[up * (part == other) for other in range(len(ups))] for part, up in enumerate(ups)])
        tensors |= {f"{module}.lora_down.weight": np.vstack(downs), f"{module}.lora_up.weight": joined}
        tensors[f"{module}.alpha"] = np.float32(alpha_of(len(sizes)))
        products = [1.5 * up.astype(np.float64) @ down for up, down in zip(ups, downs, strict=True)]
        parts = {fused: np.vstack(products)} if names == "original" else dict(zip(sizes, products, strict=True))
        changes |= {f"{name}.weight": change for name, change in parts.items()}
    return Base(folder, {name: change.shape for name, change in changes.items()}), tensors, changes


@pytest.mark.parametrize("names", ["original", "diffusers"])
@pytest.mark.parametrize("alpha_of", [lambda parts: 3, lambda parts: 3 * parts], ids=["as saved", "corrected"])
def test_split_qkv_has_its_trained_scale(tmp_path, path, names, alpha_of):
    flux, tensors, changes = split_qkv(tmp_path, names, alpha_of)
    check_also_converted(flux, write_safetensors(path, tensors, SPLIT_HEADER), changes)
    assert not flux.warns("split_qkv")


@pytest.mark.parametrize("names", ["original", "diffusers"])
def test_the_rules_for_a_resized_split_qkv_restore_its_scale(tmp_path, path, names):
    flux, tensors, changes = split_qkv(tmp_path, names, lambda parts: 3)
    flux.merge(write_safetensors(path, tensors, SPLIT_HEADER | {"ss_network_dim": "Dynamic"}))
    warning = next(warning for warning in flux.report.warnings if "split_qkv" in warning)
    rules = [(pattern, int(factor)) for pattern, factor in re.findall(r'\("([^"]+)", (\d)\)', warning)]
    flux.check(lorabake.Adapter(path, rules=rules), changes)


# LyCORIS

OUTER, INNER = normal(1, 3, 4, deviation=0.1), normal(2, 4, 6, deviation=0.1)


@pytest.mark.parametrize(
    ("dtype", "alpha", "header", "scale"),
    [
        (np.float16, np.inf, {"software": '{"name": "ai-toolkit"}'}, 1),
        (ml_dtypes.bfloat16, 9999999999, {"software": '{"name": "ai-toolkit"}'}, 1),
        (np.float16, np.inf, {"ss_network_dim": "100000"}, 1),
        (np.float32, 8, {"ss_network_dim": "32", "ss_network_args": '{"conv_dim": "8"}'}, 1),
        (np.float32, 9 * 3, {"ss_network_dim": "9", "ss_network_args": '{"rs_lora": "True"}'}, 3),
    ],
)
def test_a_lokr_of_whole_factors(base, path, dtype, alpha, header, scale):
    outer, inner = OUTER.astype(dtype), INNER.astype(dtype)
    write_safetensors(path, {"proj.lokr_w1": outer, "proj.lokr_w2": inner, "proj.alpha": dtype(alpha)}, header)
    check_also_converted(base, path, {"proj.weight": scale * np.kron(outer.astype(float), inner.astype(float))})
    assert not base.report.warnings


def test_glora_with_rs_lora_divides_by_the_root_of_its_rank(base, path):
    shapes = {"a1": (24, 4), "a2": (4, 24), "b1": (12, 4), "b2": (4, 24)}
    factors = {name: normal(seed, *shape, deviation=0.1) for seed, (name, shape) in enumerate(shapes.items())}
    tensors = {f"proj.{name}.weight": values for name, values in factors.items()} | {"proj.alpha": np.float32(3)}
    a1, a2, b1, b2 = (values.astype(float) for values in factors.values())
    write_safetensors(path, tensors, {"ss_network_args": '{"rs_lora": "True"}'})
    check_also_converted(base, path, {"proj.weight": 1.5 * (base.weights["proj.weight"] @ a1 @ a2 + b1 @ b2)})


# ai-toolkit


def test_locon_s_scalar_multiplies_the_pair_and_its_bias(base, path):
    tensors, product = kohya("lora_unet_proj", 12, 24, alpha=6)
    bias = normal(3, 12)
    write_safetensors(path, tensors | {"lora_unet_proj.scalar": np.float32(0.125), "lora_unet_proj.lora_up.bias": bias})
    check_also_converted(base, path, {"proj.weight": 0.1875 * product, "proj.bias": 0.1875 * bias.astype(float)})


def ai_toolkit_dora(base, module, scale):
    """Its norm and its correction leave the scale out."""
    tensors, product = kohya(module, 12, 24)
    summed = base.weights["proj.weight"] + product
    norms = np.linalg.norm(summed, axis=1)
    magnitude = (norms * (1 + normal(5, 12, deviation=0.1))).astype(np.float32)
    return tensors | {f"{module}.magnitude": magnitude}, scale * product + (magnitude / norms - 1)[:, None] * summed


def test_dora_with_dotted_keys_has_scale_one(base, path):
    tensors, change = ai_toolkit_dora(base, "diffusion_model.blocks.proj", 1)
    tensors = {name.replace("blocks.", ""): values for name, values in tensors.items()}
    base.check(write_safetensors(path, tensors), {"proj.weight": change})


@pytest.mark.parametrize("alpha", [4, 1, 6])
def test_dora_with_flattened_keys_takes_its_alpha_from_a_config(base, path, alpha):
    tensors, change = ai_toolkit_dora(base, "lora_unet_proj", alpha / 4)
    write_advised_config(base, write_safetensors(path, tensors), lora_alpha=alpha)
    check_also_converted(base, path, {"proj.weight": change})
    base.check(path, {"proj.weight": -0.5 * change}, strength=-0.5)


# OneTrainer


def onetrainer_oft(weight, triangles, is_scaled):
    """It turns a linear layer's input, and a convolution's weights."""
    skew = np.zeros((len(triangles), 4, 4))
    skew[(slice(None), *np.triu_indices(4, 1))] = triangles / (2 * np.sqrt(3) if is_scaled else 1)
    skew -= skew.swapaxes(1, 2)
    rotations = sum(count * np.linalg.matrix_power(skew, power) for power, count in enumerate((1, 2, 2, 2, 1)))
    flat = weight.reshape(len(weight), -1)
    rotations = np.broadcast_to(rotations, (flat.shape[1] // 4, 4, 4))

    def turned(rows):
        return np.einsum("ork,rkc->orc", rows.reshape(len(rows), -1, 4), rotations).reshape(rows.shape)

    trained = turned(flat) if weight.ndim == 4 else (turned(np.eye(flat.shape[1])) @ flat.T).T
    return trained.reshape(weight.shape) - weight


@pytest.mark.parametrize(
    ("prefix", "header", "marker"),
    [
        ("lora_unet_", None, None),
        ("diffusion_model.", ONETRAINER, None),
        ("diffusion_model.", None, np.True_),
        ("lora_unet_", ONETRAINER, ml_dtypes.bfloat16(1)),
    ],
)
def test_onetrainer_s_oft(base, path, prefix, header, marker):
    tensors, changes = {}, {}
    for seed, (layer, blocks) in enumerate({"proj": 6, "conv": 6, "point": 1}.items()):
        tensors[f"{prefix}{layer}.oft_R.weight"] = triangles = normal(seed, blocks, 6, deviation=0.1)
        tensors |= {} if marker is None else {f"{prefix}{layer}.oft_R.scaled_oft": marker}
        changes[f"{layer}.weight"] = onetrainer_oft(base.weights[f"{layer}.weight"], triangles, marker is not None)
    check_also_converted(base, write_safetensors(path, tensors, header), changes)
    assert not base.report.warnings


def test_onetrainer_s_loha_keeps_a_convolution_s_axes(base, path):
    ups = [normal(seed, 6, 2, 1, 1, deviation=0.3) for seed in (1, 2)]
    downs = [normal(seed, 2, 8, 3, 1, deviation=0.3) for seed in (3, 4)]
    factors = dict(zip(("w1_a", "w2_a", "w1_b", "w2_b"), ups + downs, strict=True))
    tensors = {f"lora_unet_conv.hada_{name}": values for name, values in factors.items()}
    write_safetensors(path, tensors | {"lora_unet_conv.alpha": np.float32(3)}, ONETRAINER)
    first, second = (up.reshape(6, 2).astype(float) @ down.reshape(2, -1) for up, down in zip(ups, downs, strict=True))
    base.check(path, {"conv.weight": (1.5 * first * second).reshape(6, 8, 3, 1)})


# SimpleTuner and DiffSynth-Studio


def test_simpletuner_s_export_for_comfyui_is_scaled_once(base, path):
    tensors, product = lora_pair("diffusion_model.proj", 12, 24)
    header = {"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 6}), "modelspec.implementation": "diffusers"}
    write_safetensors(path, tensors | {"diffusion_model.proj.alpha": np.float32(6)}, header)
    base.check(path, {"proj.weight": 1.5 * product})
    assert base.report.adapters[0].trainer == "SimpleTuner"


def test_diffsynth_has_scale_one(base, path):
    tensors, product = lora_pair("proj", 12, 24, suffixes=("lora_A.default.weight", "lora_B.default.weight"))
    base.check(write_safetensors(path, tensors), {"proj.weight": product})
    assert not base.report.warnings


def test_minimax_h3_s_two_row_orders_are_a_warning(tmp_path, path):
    model = Base(tmp_path, {"blocks.0.attn.qkv_proj.weight": (24, 16)})
    model.merge(write_safetensors(path, lora_pair("diffusion_model.blocks.0.attn.qkv_proj", 24, 16)[0]))
    assert model.warns("two row orders")


# Wrappers


@pytest.mark.parametrize(
    "module",
    [
        "transformer._orig_mod.transformer_blocks.0.attn.to_out.0",
        "transformer.transformer_blocks.0._orig_mod.attn.to_out.0",
        "transformer.transformer_blocks.0._fsdp_wrapped_module._checkpoint_wrapped_module.attn.to_out.0",
        "lora_unet__orig_mod_double_blocks_0_img_attn_proj",
        "lycoris__transformer_blocks_0_attn_to_out_0",
        "lycoris__orig_mod_transformer_blocks_0_attn_to_out_0",
    ],
)
def test_a_wrapped_module_lands(tmp_path, path, module):
    flux = Base(tmp_path, {"double_blocks.0.img_attn.proj.weight": (8, 16)})
    tensors, product = kohya(module, 8, 16, alpha=6)
    flux.check(write_safetensors(path, tensors), {"double_blocks.0.img_attn.proj.weight": 1.5 * product})


def test_a_parameter_named_scalar_is_no_suffix(tmp_path, path):
    model = Base(tmp_path, {"proj.weight": (12, 24), "gate.scalar": (1,)})
    tensors, product = lora_pair("proj", 12, 24)
    model.check(
        write_safetensors(path, tensors | {"gate.scalar": np.float32([0.5])}),
        {"proj.weight": product},
        {"gate.scalar": np.array([0.5])},
    )
    assert open_adapter(path).resolve().data.scales == {}


# Leaving a module out


@pytest.mark.parametrize(
    ("tensors", "code"),
    [
        ({"proj.gate": np.float32(0.1)}, "unsupported"),
        ({"proj.lora_E": normal(1, 4, 1)}, "unsupported"),
        ({"proj.lora_A.mask.0": normal(1, 4)}, "unsupported"),
        ({"proj.mixer.alpha": np.float32(1)}, "unsupported"),
        ({"proj.lora_A.bias": normal(1, 4)}, "unmatched_keys"),
        ({"proj.weight": normal(1, 12, 20)}, "shape_mismatch"),
        ({"proj.lora_A.weight": normal(1, 4, 20)}, "shape_mismatch"),
        ({"proj.hada_w1_a": normal(1, 12, 4)}, "incomplete_adapter"),
    ],
)
def test_a_module_is_skipped_whole(base, path, tensors, code):
    spoiled = lora_pair("proj", 12, 24)[0] | {"proj.bias": normal(2, 12)} | tensors
    sound, product = lora_pair("point", 6, 8)
    base.refuses(write_safetensors(path, spoiled | sound), code, "skip_unmatched")
    base.check(path, {"point.weight": product[..., None, None]}, skip_unmatched=True)
    assert sorted(entry.key for entry in base.report.unmatched) == sorted(spoiled)
