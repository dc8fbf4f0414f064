"""Each limit of docs/limits.md that Python keeps. benchmarks/refusals.py shows what the refusals cost."""

import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest

from lorabake import Adapter, LorabakeError, apply_lora
from lorabake._adapters import torch_file
from lorabake._base import json_files, patterns
from support.files import lora_pair, normal, write_gguf, write_peft, write_safetensors
from support.merging import HF_UP, INNER, UP, WIDTH, hf_folder, llama_gguf, refusal, up_adapter
from support.torch_files import write_torch

PAIR = lora_pair(HF_UP, INNER, WIDTH)[0]
SLOW_PATTERN = r"(.|..|...)*(.|..)*(.*)*(.*)*\1\2\3\4\d"


@pytest.fixture
def model(tmp_path):
    return hf_folder(tmp_path / "base", shards=2)


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("within", "beyond", "words"),
    [
        ({"a": nested(63)}, {"a": nested(64)}, "limit of 64 levels"),
        ({"a": [0] * 99}, {"a": [0] * 100}, "limit of 100 values"),
        ({"a": "😀\\ud800"}, {"a": "😀\ud800"}, "half of a character"),
        ({"😀": 1}, {"a": [{"\udc80": 1}]}, "half of a character"),
    ],
    ids=["nesting", "values", "text", "key"],
)
def test_json_at_a_limit_and_past_it(within, beyond, words):
    assert json_files.parse_json(json.dumps(within), "it", max_values=100) == within
    with pytest.raises(LorabakeError, match=words):
        json_files.parse_json(json.dumps(beyond), "it", max_values=100)


def test_a_tokenizer_may_be_larger_than_other_json(tmp_path, model, adapter):
    path = adapter / "tokenizer.json"
    document = {"added_tokens": [], "merges": [0] * json_files.MAX_VALUES, "vocab": "é" * (json_files.MAX_BYTES // 2)}
    path.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    output = apply_lora(model, adapter, tmp_path / "merged", tokenizer_from=adapter).output
    assert (output / "tokenizer.json").read_bytes() == path.read_bytes()
    path.write_text('{"merges": [' + "0," * 2_500_000 + "0]}")
    with pytest.raises(LorabakeError, match="limit of 2,500,000 values"):
        apply_lora(model, adapter, tmp_path / "out", tokenizer_from=adapter)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("base/config.json", 16 * 2**20),
        ("base/model.safetensors.index.json", 48 * 2**20),
        ("style/adapter_config.json", 16 * 2**20),
        ("style/tokenizer.json", 96 * 2**20),
        ("style/chat_template.jinja", 2**20),
        ("names.json", 2**20),
    ],
)
def test_the_size_of_each_kind_of_file(tmp_path, model, adapter, name, size):
    (tmp_path / "names.json").write_text('{"version": 1}')
    with (tmp_path / name).open("wb") as file:
        file.truncate(size + 1)
    with pytest.raises(LorabakeError, match=f"limit of {size:,} bytes"):
        apply_lora(model, adapter, tmp_path / "out", name_map=tmp_path / "names.json", tokenizer_from=adapter)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"target_modules": [0] * 250_000}, "limit of 250,000 values"),
        ({"modules_to_save": ["a"] * 1001}, "at most 1,000"),
        ({"task_type": "a" * 4097}, "at most 4,096"),
        ({"rank_pattern": dict.fromkeys(map(str, range(50_001)), 4)}, "limit of 50,000 patterns"),
        ({"rank_pattern": {"a{120000}": 4}, "alpha_pattern": {"b{120000}": 4}}, "with all repeats counted"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapters_config(tmp_path, model, config, words):
    adapter = write_peft(tmp_path / "style", PAIR, r=4, **config)
    assert words in refusal(tmp_path, "invalid_config", model, adapter, "out")


def test_the_configs_in_one_header_share_one_limit(tmp_path, model):
    tensors = {f"{prefix}.{key}": factor for prefix in "ab" for key, factor in PAIR.items()}
    header = {f"{prefix}.lora_alpha": "4" for prefix in "ab"} | {f"{p}.alpha_pattern": '{"x{120000}": 1}' for p in "ab"}
    adapter = write_safetensors(tmp_path / "a.safetensors", tensors, header)
    assert "with all repeats counted" in refusal(tmp_path, "invalid_config", model, adapter, "out")
    write_safetensors(adapter, tensors, header | dict.fromkeys(("a.notes", "b.notes"), "," * 125_001))
    assert "limit of 250,000 values" in refusal(tmp_path, "invalid_config", model, adapter, "out")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["a." * 31 + "lora_A.weight"], "limit of 32 dotted parts"),
        ([f"t{number}.trainable_tokens_delta" for number in range(17)], "limit of 16 tables"),
    ],
)
def test_an_adapters_keys(tmp_path, model, keys, words):
    adapter = write_peft(tmp_path / "style", dict.fromkeys(keys, normal(0, 1, 2)))
    assert words in refusal(tmp_path, "invalid_file", model, adapter, "out")


@pytest.mark.parametrize("shape", [(), (2**40, 0)])
def test_a_new_head_has_weights(tmp_path, model, shape):
    adapter = write_peft(tmp_path / "style", PAIR | {"score.weight": np.zeros(shape, "f")}, r=4, task_type="SEQ_CLS")
    assert "saves a new head" in refusal(tmp_path, "invalid_config", model, adapter, "out")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no mkfifo")
def test_a_pipe_in_place_of_a_config_is_not_waited_for(tmp_path, model, adapter):
    (adapter / "adapter_config.json").unlink()
    os.mkfifo(adapter / "adapter_config.json")
    assert "not a regular file" in refusal(tmp_path, "invalid_config", model, adapter, "out")


@pytest.mark.parametrize(("pattern", "words"), [(SLOW_PATTERN, "too long to match"), ("(a{9999}){9999}", "repeats")])
def test_a_rule_cannot_hang_the_merge(tmp_path, model, adapter, monkeypatch, pattern, words):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    assert words in refusal(tmp_path, "invalid_argument", model, Adapter(adapter, rules=[(pattern, 0)]), "out")
    assert words in refusal(tmp_path, "invalid_argument", model, adapter, "out", tensor_type_rules=[(pattern, "f16")])


def test_time_is_counted_over_all_names(monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(patterns.time, "thread_time", lambda: next(clock) / 100)
    rule = patterns.BoundedPattern("(?i)UP")
    assert [rule.search(name) for name in ("ffn_up", "ffn_down")] == [True, False]
    with pytest.raises(LorabakeError, match="too long"):
        list(map(rule.search, ["ffn_up"] * 100))


@pytest.mark.parametrize(
    ("name", "shape", "code", "words"),
    [
        ("blk.0.attn_q.weight", (2**40, 0), "wrong_model", "does not fit"),
        ("blk.0.attn_q.weight", (2**17 + 4, 1), "unsupported", "limit of 131,072"),
        ("blk.0.ffn_up_exps.weight", (2**14 + 1, 1, 1), "unsupported", "limit of 16,384"),
    ],
)
def test_a_models_shapes(tmp_path, name, shape, code, words):
    model = write_gguf(tmp_path / "base.gguf", {name: np.zeros(shape, "f")}, metadata={"llama.attention.head_count": 2})
    adapter = write_peft(tmp_path / "style", lora_pair("model.layers.0.mlp.experts.0.up_proj", 2, 2)[0], r=4)
    assert words in refusal(tmp_path, code, model, adapter)


def test_an_index_of_too_many_shards(tmp_path, model, adapter):
    weight_map = {str(number): f"{number}.safetensors" for number in range(4097)}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert "limit of 4,096 shards" in refusal(tmp_path, "invalid_config", model, adapter, "out")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prefix": dict.fromkeys(map(str, range(1001)), "a")}, "limit of 1,000 entries"),
        ({"packed": {"a": list(map(str, range(65)))}}, "limit of 64 parts"),
        ({"packed": {"a": ["x.a", "y.a", "z.a"]}}, "2 of them packed too"),
        ({"prefix": {"": "a" * 500}}, "limit of 512 characters"),
        ({"prefix": {"model": "\ud800"}}, "must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_map(tmp_path, model, adapter, fields, words):
    assert words in refusal(tmp_path, "invalid_config", model, adapter, "out", name_map={"version": 1, **fields})


@pytest.mark.parametrize(
    ("names", "words"), [(map(str, range(33)), "limit of 32"), (["../x"], "odd name"), (["a\0"], "odd name")]
)
def test_chat_templates(tmp_path, model, adapter, names, words):
    templates = [{"name": name, "template": "x"} for name in names]
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert words in refusal(tmp_path, "invalid_config", model, adapter, "out", tokenizer_from=adapter)


def test_an_importance_matrix(tmp_path, adapter):
    model, matrix = llama_gguf(tmp_path / "base.gguf"), tmp_path / "imatrix"
    matrix.write_bytes(struct.pack("<i", 50_001) + bytes(100))
    assert "limit of 50,000" in refusal(tmp_path, "invalid_file", model, adapter, imatrix=matrix)
    ones = np.ones((3, WIDTH), np.float32)
    write_gguf(matrix, {f"{UP}.in_sum2": ones[:1], f"{UP}.counts": ones[:, :1]}, None)
    assert "not an importance matrix" in refusal(tmp_path, "invalid_file", model, adapter, imatrix=matrix)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (pickle.dumps({"a" * 513: 0}, 2), "key of over 512"),
        (pickle.dumps({"a" * 300: {"b" * 300: 0}}, 2), "over 512 bytes"),
        (pickle.dumps(dict.fromkeys(map(str, range(30_001))), 2), "over 30,000 entries"),
    ],
    ids=["key", "name", "entries"],
)
def test_a_pickle(tmp_path, model, program, words):
    adapter = write_torch(tmp_path / "a.pt", {}, members={"data.pkl": program})
    assert words in refusal(tmp_path, "invalid_file", model, adapter, "out")


def test_a_zip(tmp_path, model, monkeypatch):
    adapter = write_torch(tmp_path / "a.pt", PAIR, members={f"{number:060000}": b"" for number in range(35)})
    assert "directory is over the limit" in refusal(tmp_path, "invalid_file", model, adapter, "out")

    content = bytearray(write_torch(adapter, PAIR, zipfile.ZIP_DEFLATED).read_bytes())
    monkeypatch.setattr(torch_file, "MAX_INFLATED_BYTES", 10_000)
    assert "compressed, and over the limit" in refusal(tmp_path, "invalid_file", model, adapter, "out")

    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 20, len(content))  # its compressed size
    adapter.write_bytes(content)
    assert "overlap" in refusal(tmp_path, "invalid_file", model, adapter, "out")
