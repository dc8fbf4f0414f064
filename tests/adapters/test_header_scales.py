"""Scales that a single file keeps in its header, and records there that must not be taken for one."""

import json

import numpy as np
import pytest

from lorabake._adapters import open_adapter
from support.adapter_cases import Base
from support.files import lora_pair, normal, write_safetensors

Q, Q_PRODUCT = lora_pair("transformer.attn.to_q", 32, 24, rank=16)
K, K_PRODUCT = lora_pair("transformer.attn.to_k", 8, 24, rank=2, seed=1)


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path, {"attn.to_q.weight": (32, 24), "attn.to_k.weight": (8, 24)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.safetensors"


def as_json(config):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{name}": value for name, value in config.items()})}


def as_flat(config):
    return {f"transformer.{name}": str(value) for name, value in config.items()}


@pytest.mark.parametrize("form", [as_json, as_flat])
def test_alpha_in_the_header(base, path, form):
    write_safetensors(path, Q, form({"lora_alpha": 64, "r": 16}))
    base.check(path, {"attn.to_q.weight": 4 * Q_PRODUCT})
    assert "header" in base.report.adapters[0].scale_source


@pytest.mark.parametrize("form", [as_json, as_flat])
def test_patterns_and_rank_stabilisation_in_the_header(base, path, form):
    patterns = {"rank_pattern": {"^attn.to_k": 2}, "alpha_pattern": {"to_k": 3}}
    write_safetensors(path, Q | K, form({"lora_alpha": 6, "r": 16, "use_rslora": True, "revision": None, **patterns}))
    base.check(path, {"attn.to_q.weight": 1.5 * Q_PRODUCT, "attn.to_k.weight": 3 / 2**0.5 * K_PRODUCT})


def test_the_header_beats_alpha_tensors_as_in_diffusers(base, path):
    tensors = Q | {"transformer.attn.to_q.alpha": np.float32(1)}
    base.check(write_safetensors(path, tensors, as_json({"lora_alpha": 8})), {"attn.to_q.weight": Q_PRODUCT / 2})


def test_each_component_has_its_own_config(path):
    encoder, _ = lora_pair("text_encoder.q_proj", 8, 8)
    second, _ = lora_pair("text_encoder_2.q_proj", 8, 8)
    alphas = {"transformer.lora_alpha": 64, "text_encoder.lora_alpha": 2, "text_encoder_2.lora_alpha": 12}
    write_safetensors(path, Q | encoder | second, {"lora_adapter_metadata": json.dumps(alphas)})
    expected = {"transformer.attn.to_q": 4, "text_encoder.q_proj": 0.5, "text_encoder_2.q_proj": 3}
    assert open_adapter(path).resolve().data.scales == expected


def test_a_models_own_save_has_no_prefixes(base, path):
    pair, product = lora_pair("attn.to_k", 8, 24)
    write_safetensors(path, pair, {"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 10})})
    base.check(path, {"attn.to_k.weight": 2.5 * product})


@pytest.mark.parametrize(
    ("metadata", "code", "message"),
    [
        (as_json({"r": 32, "lora_alpha": 32}), "invalid_config", "rank 32, but its factors have rank 16"),
        (as_json({"r": 16, "lora_alpha": 16, "init_lora_weights": "pissa"}), "unsupported", "rewrote the base"),
        (as_flat({"lora_alpha": "many"}), "invalid_config", "finite number"),
        ({"lora_adapter_metadata": "{"}, "invalid_config", "lora_adapter_metadata is not valid JSON"),
    ],
)
def test_a_header_that_cannot_be_right(base, path, metadata, code, message):
    base.refuses(write_safetensors(path, Q, metadata), code, message)


def test_a_header_without_an_alpha_gives_no_scale(base, path):
    write_safetensors(path, Q, {"lora_adapter_metadata": json.dumps({"description": "ink"})})
    base.check(path, {"attn.to_q.weight": Q_PRODUCT})


def test_a_header_that_outlived_a_renaming_only_warns(base, path):
    pair, product = lora_pair("diffusion_model.attn.to_k", 8, 24)
    base.check(write_safetensors(path, pair, as_json({"r": 4, "lora_alpha": 8})), {"attn.to_k.weight": product})
    assert base.warns("merged at scale 1")


@pytest.mark.parametrize(("alpha", "warns"), [("8.0", True), ("16", False), ("None", False), ("nan", False)])
def test_kohyas_training_record_is_never_applied(base, path, alpha, warns):
    base.check(write_safetensors(path, Q, {"ss_network_alpha": alpha}), {"attn.to_q.weight": Q_PRODUCT})
    assert base.warns("multiply the strength by 0.5") == warns


@pytest.mark.parametrize(("alpha", "warns"), [(1, True), (32, False)])
def test_a_lokr_of_whole_factors_has_scale_one(base, path, alpha, warns):
    first, second = normal(1, 4, 4), normal(2, 8, 6)
    tensors = {"attn.to_q.lokr_w1": first, "attn.to_q.lokr_w2": second, "attn.to_q.alpha": np.float32(alpha)}
    write_safetensors(path, tensors, {"ss_network_dim": "32"})
    base.check(path, {"attn.to_q.weight": np.kron(first, second)})
    assert base.warns("1/32") == base.warns("use strength 0.03125") == warns
    base.check(path, {"attn.to_q.weight": np.kron(first, second) / 32}, strength=1 / 32)
