"""VoxCPM's native adapters: the merge, and a failing case for each of the ten rules."""

import json

import ml_dtypes
import numpy as np
import pytest

import lorabake
from support.adapter_cases import Base
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.torch_files import write_torch

ABSENT = object()
ATTENTION = {"q_proj": (32, 16), "k_proj": (8, 16), "v_proj": (8, 16), "o_proj": (16, 32)}


def layers(*roots):
    return {f"{root}.layers.0.self_attn.{name}": shape for root in roots for name, shape in ATTENTION.items()}


LM = layers("base_lm", "residual_lm")
DIT = layers("feat_decoder.estimator.decoder")
PROJ = dict.fromkeys(("enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj", "fusion_concat_proj"), (16, 12))
OTHERS = layers("feat_encoder.encoder") | {"base_lm.embed_tokens": (24, 16), "base_lm.layers.0.mlp.up_proj": (24, 16)}
FIRST = next(iter(LM))


def model(tmp_path, modules=LM | DIT | PROJ | OTHERS, architecture="voxcpm2", dtype=np.float32):
    shapes = {f"{module}.weight": shape for module, shape in modules.items()}
    return Base(tmp_path, shapes, {"architecture": architecture}, dtype)


def pairs(modules):
    made = {m: lora_pair(m, *s, seed=i, suffixes=("lora_A", "lora_B")) for i, (m, s) in enumerate(modules.items())}
    tensors = {key: tensor for pair, _ in made.values() for key, tensor in pair.items()}
    return tensors, {f"{module}.weight": product for module, (_, product) in made.items()}


TENSORS, PRODUCTS = pairs(LM)


@pytest.fixture
def voice(tmp_path):
    def write(tensors=TENSORS, document=None, **config):
        (folder := tmp_path / "voice").mkdir(exist_ok=True)
        config = {k: v for k, v in ({"r": 4, "alpha": 2, "enable_lm": True} | config).items() if v is not ABSENT}
        (folder / "lora_config.json").write_text(json.dumps(document or {"base_model": "x", "lora_config": config}))
        write_safetensors(folder / "lora_weights.safetensors", tensors)
        return folder

    return write


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_sum_is_rounded_once(tmp_path, voice, dtype):
    base = model(tmp_path, dtype=dtype)
    # Factors on a coarse binary grid make the product exact in f32, in whatever order it is summed.
    tensors = {key: np.round(tensor * 512) / 512 for key, tensor in pairs(LM | DIT | PROJ)[0].items()}
    merged = base.merge(voice(tensors, enable_dit=True, enable_proj=True), rounding="nearest")
    assert merged.keys() == base.weights.keys()
    for name, weight in base.weights.items():
        down, up = (tensors.get(name.replace("weight", side)) for side in ("lora_A", "lora_B"))
        expected = weight if down is None else (weight.astype(np.float32) + 0.5 * (up @ down)).astype(dtype)
        np.testing.assert_array_equal(merged[name], expected.astype(np.float64), err_msg=name)


@pytest.mark.parametrize("alpha", [0, -3, 0.25])
def test_any_finite_alpha(tmp_path, voice, alpha):
    adapter = voice(alpha=alpha, target_modules_dit="not looked at")
    model(tmp_path).check(adapter, {name: alpha / 4 * product for name, product in PRODUCTS.items()})


def test_a_checkpoint_file(tmp_path, voice):
    folder = voice()
    (folder / "lora_weights.safetensors").unlink()
    write_torch(folder / "lora_weights.ckpt", {"state_dict": TENSORS})
    model(tmp_path).check(folder, {name: product / 2 for name, product in PRODUCTS.items()})


def test_version_1_has_three_projections(tmp_path, voice):
    three = dict(list(PROJ.items())[:3])
    tensors, products = pairs(three)
    base = model(tmp_path, LM | DIT | three, "voxcpm")
    base.check(voice(tensors, enable_lm=ABSENT, enable_proj=True, alpha=4), products)


def test_two_quantized_gguf_files(tmp_path, voice):
    weight, names = normal(1, 64, 64), ("blk.0.attn_v.weight", "a.gen.res.blk.0.attn_v.weight")
    kind = {"clip.gen.audio.projector_type": "voxcpm2_gen"}
    files = {
        "model": write_gguf(tmp_path / "main.gguf", {names[0]: (weight, "Q8_0")}, "minicpm"),
        "mmproj": write_gguf(tmp_path / "mmproj.gguf", {names[1]: (weight, "Q8_0")}, "clip", kind),
    }
    tensors, products = pairs({f"{root}.layers.0.self_attn.v_proj": (64, 64) for root in ("base_lm", "residual_lm")})
    adapter = voice(tensors, alpha=12, target_modules_lm=["v_proj"])

    with pytest.raises(lorabake.LorabakeError, match=r"under residual_lm.*roles .model. and .mmproj."):
        lorabake.apply_lora(files["model"], adapter, tmp_path / "half.gguf")
    lorabake.apply_lora(files, adapter, tmp_path / "out")

    for file, name, product in zip(files.values(), names, products.values(), strict=True):
        base, merged = read_tensors(file)[name], read_tensors(tmp_path / "out" / file.name)[name]
        assert merged.type == "Q8_0"
        assert kept(base.values, merged.values, 3 * product) == pytest.approx(1, abs=0.02)


def test_weights_without_their_config(tmp_path, voice):
    (voice() / "lora_config.json").unlink()
    model(tmp_path).refuses(tmp_path / "voice", "invalid_config", "VoxCPM's keys")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"document": [1]}, "JSON object"),
        ({"document": {"r": 4, "alpha": 2, "enable_lm": True}}, '"lora_config" must be an object'),
        *(({"r": value}, '"r" must be an integer above 0') for value in (True, 4.0, "4", 0, ABSENT)),
        *(({"alpha": value}, '"alpha" must be a finite number') for value in (True, np.nan, np.inf, "2", ABSENT)),
        *(({"enable_dit": value}, '"enable_dit" must be true or false') for value in (1, None)),
        *(({"target_modules_lm": value}, "a non-empty list") for value in (None, "q_proj", [], [""], [1])),
        ({"enable_lm": False}, "targets no layer"),
    ],
)
def test_rules_1_to_5_and_7_on_the_config(tmp_path, voice, config, message):
    model(tmp_path).refuses(voice(**config), "invalid_config", message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target_modules_lm": ["z", "q_proj", "embed_tokens"]}, "under base_lm: embed_tokens, z\\."),
        ({"target_modules_lm": ["up_proj"]}, "under residual_lm: up_proj"),
        ({"enable_proj": True, "target_proj_modules": ["q_proj"]}, "at the model's root: q_proj"),
    ],
)
def test_rule_6_each_name_matches_under_each_root(tmp_path, voice, config, message):
    model(tmp_path).refuses(voice(**config), "wrong_model", message)


def test_rule_8_the_keys_are_exactly_the_targets(tmp_path, voice):
    base, fewer = model(tmp_path), {key: tensor for key, tensor in TENSORS.items() if not key.startswith(FIRST)}
    base.refuses(voice(fewer), "incomplete_adapter", f"Missing: {FIRST}.lora_A, {FIRST}.lora_B\\.")
    more = TENSORS | pairs(layers("feat_encoder.encoder"))[0]
    base.refuses(voice(more), "unmatched_keys", "Unexpected: feat_encoder", skip_unmatched=True)


def test_rule_9_the_base_is_floating_point(tmp_path, voice):
    model(tmp_path, dtype=np.int8).refuses(voice(), "unsupported", "must be floating point and have data, but is I8")


@pytest.mark.parametrize(
    ("spoil", "code", "message"),
    [
        (lambda up: up.T, "shape_mismatch", r"has the shape \[4, 32\].*\[32, 4\]"),
        (lambda up: up.astype(np.int32), "unsupported", "lora_B must be floating point"),
        (lambda up: np.where(up == up.max(), np.nan, up), "not_finite", "NaN or infinity"),
        (lambda up: np.where(up == up.max(), -np.inf, up).astype(np.float16), "not_finite", "NaN or infinity"),
    ],
)
def test_rule_10_the_factors(tmp_path, voice, spoil, code, message):
    tensors = TENSORS | {f"{FIRST}.lora_B": spoil(TENSORS[f"{FIRST}.lora_B"])}
    model(tmp_path).refuses(voice(tensors), code, message, dry_run=True)


def test_rule_10_one_rank_for_all_layers(tmp_path, voice):
    model(tmp_path).refuses(voice(r=8), "shape_mismatch", "the config's r")
