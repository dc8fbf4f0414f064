"""Models and adapters that disagree on which layers are packed into one."""

import json

import numpy as np
import pytest
from lorabake_tables.packings import PACKINGS

from lorabake._merge.layouts import build_layout
from lorabake._models.files import open_model
from support.files import in_rows, normal
from support.language_models import (
    assert_changes,
    assert_refused,
    checkpoint,
    gguf_model,
    merge,
    peft_adapter,
    rope,
    stored,
)

ATTENTION = "model.layers.0.self_attn"
QKV = f"{ATTENTION}.qkv_proj.weight"
# Thirds of 96 would be wrong.
ROWS = {"q_proj": (0, 64), "k_proj": (64, 16), "v_proj": (80, 16)}

TABLE = [
    ("qkv_proj", {"q_proj": 32, "k_proj": 8, "v_proj": 8}),
    ("gate_up_proj", {"gate_proj": 20, "up_proj": 20}),
    ("gate_up_proj", {"w1": 20, "w3": 20}),
    ("w13", {"w1": 20, "w3": 20}),
    ("fused_qkv_a_proj", {"q_a_proj": 12, "kv_a_proj_with_mqa": 20}),
    ("in_proj_qkvz", {"in_proj_qkv": 40, "in_proj_z": 16}),
    ("in_proj_qkv", {"in_proj_q": 8, "in_proj_k": 8, "in_proj_v": 24}),
    ("mixer.in_proj", {"mixer.gate_proj": 16, "mixer.x_proj": 16, "mixer.bc_dt_proj": 10}),
    ("in_proj_ba", {"in_proj_b": 6, "in_proj_a": 6}),
    ("to_qkv", {"to_q": 32, "to_k": 16, "to_v": 16}),
    ("add_kv_proj", {"add_q_proj": 16, "add_k_proj": 16, "add_v_proj": 16}),
    ("attention.self.qkv", {"attention.self.query": 16, "attention.self.key": 16, "attention.self.value": 16}),
]


def test_the_table_here_is_whole():
    assert [(packed, tuple(parts)) for packed, parts in TABLE] == [(entry.packed, entry.parts) for entry in PACKINGS]


@pytest.mark.parametrize(("packed", "parts"), TABLE)
def test_separate_adapter_on_a_packed_model(tmp_path, packed, parts):
    base = checkpoint(tmp_path, {f"x.{packed}.weight": (sum(parts.values()), 24)}, model_type="qwen3_5")
    adapter, changes = peft_adapter(tmp_path, {f"x.{part}": (rows, 24) for part, rows in parts.items()})
    assert_changes(base, merge(base, adapter), {f"x.{packed}.weight": np.concatenate(changes)})


@pytest.mark.parametrize(("packed", "parts"), TABLE)
def test_packed_adapter_on_a_separate_model(tmp_path, packed, parts):
    base = checkpoint(tmp_path, {f"x.{part}.weight": (rows, 24) for part, rows in parts.items()})
    adapter, (change,) = peft_adapter(tmp_path, {f"x.{packed}": (sum(parts.values()), 24)})
    pieces = np.split(change, np.cumsum(list(parts.values()))[:-1])
    assert_changes(
        base, merge(base, adapter), {f"x.{part}.weight": piece for part, piece in zip(parts, pieces, strict=True)}
    )


@pytest.mark.parametrize("parts", [["q_proj"], ["k_proj"], ["v_proj"], ["q_proj", "v_proj"]])
def test_the_adapters_own_rows_settle_the_sizes(tmp_path, parts):
    base = checkpoint(tmp_path, {QKV: (96, 24)})
    adapter, changes = peft_adapter(tmp_path, {f"{ATTENTION}.{part}": (ROWS[part][1], 24) for part in parts})
    expected = sum(in_rows(change, ROWS[part][0], 96) for part, change in zip(parts, changes, strict=True))
    assert_changes(base, merge(base, adapter), {QKV: expected})


EVIDENCE = [
    ({f"{ATTENTION}.o_proj.weight": (24, 64)}, {}),
    ({}, {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8, "hidden_size": 24}),
]


@pytest.mark.parametrize(("siblings", "config"), EVIDENCE)
def test_the_model_settles_the_sizes_for_a_bias(tmp_path, siblings, config):
    base = checkpoint(tmp_path, {QKV: (96, 24), f"{ATTENTION}.qkv_proj.bias": (96,), **siblings}, **config)
    bias = normal(9, 16)
    adapter, _ = peft_adapter(tmp_path, {}, {f"{ATTENTION}.k_proj.bias": bias})
    expected = stored(base)[f"{ATTENTION}.qkv_proj.bias"]
    expected[64:80] = bias
    np.testing.assert_allclose(stored(merge(base, adapter))[f"{ATTENTION}.qkv_proj.bias"], expected, atol=1e-8)


@pytest.mark.parametrize(("siblings", "config"), EVIDENCE)
def test_an_adapter_for_other_heads_is_refused_though_its_rows_add_up(tmp_path, siblings, config):
    base = checkpoint(tmp_path, {QKV: (96, 24), **siblings}, **config)
    adapter, _ = peft_adapter(tmp_path, {f"{ATTENTION}.{part}": (32, 24) for part in ROWS})
    assert_refused(base, adapter, "shape_mismatch", "q_proj|k_proj")


def test_unknown_sizes_are_refused(tmp_path):
    base = checkpoint(tmp_path, {QKV: (96, 24), f"{ATTENTION}.qkv_proj.bias": (96,)})
    adapter, _ = peft_adapter(tmp_path, {}, {f"{ATTENTION}.k_proj.bias": normal(9, 32)})
    assert_refused(base, adapter, "unsupported", "how many each has")


def test_a_lone_key_is_refused_where_values_have_another_size(tmp_path):
    base = checkpoint(tmp_path, {QKV: (96, 24)}, head_dim=12, v_head_dim=8)
    adapter, _ = peft_adapter(tmp_path, {f"{ATTENTION}.k_proj": (24, 24)})
    assert_refused(base, adapter, "unsupported", "how many each has")


@pytest.mark.parametrize(
    ("packed", "part", "config"),
    [
        ("transformer.h.0.attn.qkv_proj", "transformer.h.0.attn.q_proj", {}),
        ("x.qkv_proj", "x.q_proj", {"model_type": "minimax"}),
        ("x.in_proj_qkvz", "x.in_proj_z", {"model_type": "qwen3_next"}),
    ],
)
def test_an_interleaved_tensor_is_never_cut(tmp_path, packed, part, config):
    base = checkpoint(tmp_path, {f"{packed}.weight": (72, 24)}, **config)
    adapter, _ = peft_adapter(tmp_path, {part: (24, 24)})
    assert_refused(base, adapter, "unsupported", "interleaves")


def test_a_packed_adapter_is_cut_and_then_permuted(tmp_path):
    shapes = {"blk.0.attn_q.weight": (32, 24), "blk.0.attn_k.weight": (16, 24), "blk.0.attn_v.weight": (16, 24)}
    base = gguf_model(tmp_path, shapes, attention__head_count=4, attention__head_count_kv=2)
    adapter, (change,) = peft_adapter(tmp_path, {f"{ATTENTION}.qkv_proj": (64, 24)})
    expected = [rope(change[:32], 4), rope(change[32:48], 2), change[48:]]
    assert_changes(base, merge(base, adapter), dict(zip(shapes, expected, strict=True)))


def test_names_match_whole_components(tmp_path):
    stored_names = ["all", "a.all", "b.add_all", "c.all.inner"]
    view = open_model(checkpoint(tmp_path, {f"{name}.weight": (12, 4) for name in stored_names})).view
    packed = {"all": {"parts": ["one", "rest"], "sizes": [1, 2]}}
    (component, *_) = json.loads(build_layout([view], {"version": 1, "packed": packed}).to_json())["components"]
    names = {name.removesuffix(".weight") for target in component["targets"] for name in target["names"]}
    assert names == {*stored_names, "one", "rest", "a.one", "a.rest"}
