"""A user's description of a model that the tables do not know."""

import json

import numpy as np
import pytest

import lorabake
from support.files import in_rows
from support.language_models import (
    assert_changes,
    assert_refused,
    checkpoint,
    gguf_model,
    merge,
    peft_adapter,
    rope,
)

Q = "blk.0.attn_q.weight"
LLAMA_NAMES = {"version": 1, "prefix": {"blk.": "model.layers."}, "substring": {".attn_q.": ".self_attn.q_proj."}}


@pytest.mark.parametrize(
    ("rules", "tensor", "module"),
    [
        ({"substring": {"a.": "z."}}, "a.b.a.c.weight", "z.b.a.c"),
        ({"prefix": {"a.": "z."}}, "a.b.a.c.weight", "z.b.a.c"),
        ({"prefix": {"": "top."}}, "a.weight", "top.a"),
        ({"suffix": {".kernel": ".weight"}}, "a.kernel.b.kernel", "a.kernel.b"),
        # Substrings, then prefixes, then suffixes, however they are written down.
        ({"suffix": {"c.weight": "d.weight"}, "prefix": {"b.": "c."}, "substring": {"a.": "b."}}, "a.weight", "d"),
        ({"substring": {"one": "two", "two": "three"}}, "one.weight", "three"),
        ({"prefix": {"b.": "z."}, "substring": None}, "a.b.weight", "a.b"),
    ],
)
def test_renames(tmp_path, rules, tensor, module):
    base = checkpoint(tmp_path, {tensor: (32, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {module: (32, 24)})
    assert_changes(base, merge(base, adapter, name_map={"version": 1, **rules}), {tensor: change})


def test_two_names_may_change_places(tmp_path):
    base = checkpoint(tmp_path, {"up.weight": (32, 24), "gate.weight": (32, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"up": (32, 24)})
    swap = {"version": 1, "prefix": {"up.": "@", "gate.": "up.", "@": "gate."}}
    assert_changes(base, merge(base, adapter, name_map=swap), {"gate.weight": change})


def test_null_keeps_a_tensor_from_the_later_rules(tmp_path):
    base = checkpoint(tmp_path, {"a.x.weight": (32, 24), "a.copy.x.weight": (32, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"b.x": (32, 24)})
    name_map = {"version": 1, "substring": {".copy.": None}, "prefix": {"a.copy.": "b.", "a.": "b."}}
    assert_changes(base, merge(base, adapter, name_map=name_map), {"a.x.weight": change})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_describes_an_unknown_architecture(tmp_path, encoding):
    base = gguf_model(tmp_path, {Q: (32, 24)}, "novel")
    adapter, (change,) = peft_adapter(tmp_path, {"model.layers.0.self_attn.q_proj": (32, 24)})
    (tmp_path / "map.json").write_text(json.dumps(LLAMA_NAMES | {"rope_heads": {"attn_q": 4}}), encoding)
    assert_changes(base, merge(base, adapter, name_map=tmp_path / "map.json"), {Q: rope(change, 4)})


def test_a_known_permutation_survives_the_map(tmp_path):
    base = gguf_model(tmp_path, {Q: (32, 24)}, attention__head_count=4)
    adapter, (change,) = peft_adapter(tmp_path, {"model.layers.0.self_attn.q_proj": (32, 24)})
    assert_changes(base, merge(base, adapter, name_map=LLAMA_NAMES), {Q: rope(change, 4)})


def test_a_known_architecture_is_renamed_from_its_checkpoints_names(tmp_path):
    base = gguf_model(tmp_path, {Q: (32, 24)}, attention__head_count=4)
    adapter, (change,) = peft_adapter(tmp_path, {"llm.0.q": (32, 24)})
    from_gguf = {"version": 1, "prefix": {"blk.0.attn_q": "llm.0.q"}}
    assert_refused(base, adapter, "unsupported", r"Rename model\.layers\.0\.self_attn\.q_proj", name_map=from_gguf)
    from_checkpoint = {"version": 1, "prefix": {"model.layers.0.self_attn.q_proj": "llm.0.q"}}
    assert_changes(base, merge(base, adapter, name_map=from_checkpoint), {Q: rope(change, 4)})


@pytest.mark.parametrize(
    "entry",
    [
        ["wq", "wk", "wv"],
        {"parts": ["wq", "wk", "wv"], "sizes": [4, 1, 1]},
        {"parts": ["a", "wk", "b"], "sizes": [32.0, 8, 8]},
    ],
)
def test_one_part_of_a_packed_module(tmp_path, entry):
    base = checkpoint(tmp_path, {"x.fused.weight": (48, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"x.wk": (8, 24)})
    merged = merge(base, adapter, name_map={"version": 1, "packed": {"fused": entry}})
    assert_changes(base, merged, {"x.fused.weight": in_rows(change, 32, 48)})


def test_parts_of_unknown_size_are_refused(tmp_path):
    base = checkpoint(tmp_path, {"x.fused.weight": (48, 24)})
    adapter, _ = peft_adapter(tmp_path, {"x.b": (16, 24)})
    assert_refused(
        base, adapter, "unsupported", '"sizes"', name_map={"version": 1, "packed": {"fused": ["a", "b", "c"]}}
    )


def test_the_maps_sizes_beat_the_built_in_ones(tmp_path):
    base = checkpoint(tmp_path, {"x.gate_up_proj.weight": (48, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"x.up_proj": (24, 24)})
    name_map = {"version": 1, "packed": {"gate_up_proj": {"parts": ["up_proj", "gate_proj"], "sizes": [1, 1]}}}
    assert_changes(base, merge(base, adapter, name_map=name_map), {"x.gate_up_proj.weight": in_rows(change, 0, 48)})


def test_renamed_parts_are_packed(tmp_path):
    base = checkpoint(tmp_path, {"x.first.weight": (32, 24), "x.second.weight": (8, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"x.both": (40, 24)})
    name_map = {"version": 1, "substring": {"first": "a", "second": "b"}, "packed": {"both": ["a", "b"]}}
    expected = dict(zip(["x.first.weight", "x.second.weight"], np.split(change, [32]), strict=True))
    assert_changes(base, merge(base, adapter, name_map=name_map), expected)


def test_a_map_written_backwards_says_so(tmp_path):
    base = checkpoint(tmp_path, {"a.weight": (32, 24)})
    adapter, _ = peft_adapter(tmp_path, {"b": (32, 24)})
    with pytest.raises(lorabake.LorabakeError, match="from the model's tensor names to the adapter's"):
        merge(base, adapter, name_map={"version": 1, "prefix": {"b.": "a."}})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"version": None}, "version null"),
        ({"version": 2}, "version 2"),
        ({"version": True}, "version true"),
        ({"prefixes": {}}, 'unknown field "prefixes"'),
        ({"prefix": [["a", "b"]]}, "must be an object"),
        ({"prefix": {"a": 1}}, "text or null"),
        ({"substring": {"": "a"}}, "empty"),
        ({"prefix": {"a.": "c.", "b.": "c."}}, "to both a.weight and b.weight"),
        ({"prefix": {"a.": "b."}}, "to both b.weight and a.weight"),
        ({"packed": {"a": "qkv"}}, "list of different names"),
        ({"packed": {"a": ["q", "q"]}}, "list of different names"),
        ({"packed": {"a": {"parts": ["q", "k"], "rows": [1, 1]}}}, 'only "parts" and "sizes"'),
        ({"packed": {"a": {"parts": ["q", "k"], "sizes": [1, 0]}}}, "2 whole numbers"),
        ({"rope_heads": {"a": 0}}, "whole number"),
        ({"rope_heads": {"z": 4}}, "no module"),
        ({"rope_heads": {"a": 5}, "prefix": {"a.": "c."}}, "not a multiple"),
    ],
)
def test_a_faulty_map(tmp_path, fields, words):
    base = checkpoint(tmp_path, {"a.weight": (32, 24), "b.weight": (32, 24)})
    adapter, _ = peft_adapter(tmp_path, {"a": (32, 24)})
    assert_refused(base, adapter, "invalid_config", words, name_map={"version": 1} | fields)
