"""`lorabake inspect`."""

import json
import sys

import numpy as np
import pytest

from support.command import SAMPLE, SAMPLE_ADAPTER, SAMPLE_MODEL, run, succeed
from support.files import lora_pair, read_tensors, write_peft, write_safetensors

KOHYA = ("lora_down.weight", "lora_up.weight")


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def kohya_adapter(path, metadata=None):
    """Blocks 0 and 2 of one stack, with their scaled changes."""
    tensors, changes = {}, {}
    for block, rank, alpha in ((0, 4, 2), (2, 8, 24)):
        module = f"lora_unet_double_blocks_{block}_img_attn_qkv"
        pair, product = lora_pair(module, 48, 32, rank, seed=block, suffixes=KOHYA)  # so few rows that all are sampled
        tensors |= pair | {f"{module}.alpha": np.float32(alpha)}
        changes[block] = alpha / rank * product
    return write_safetensors(path, tensors, metadata), changes


def test_an_adapter_alone(tmp_path):
    tags = {"10_ink": {"inkstyle": 30, " portrait": 4}, "2_more": {"portrait": 5, "cat": 7}}
    metadata = {"modelspec.trigger_phrase": "inkstyle", "ss_tag_frequency": json.dumps(tags), "ss_steps": "1500"}
    path, changes = kohya_adapter(tmp_path / "ink.safetensors", metadata | {"ss_optimizer": "None"})
    facts = succeed("inspect", path, "--json").json
    assert (facts["kind"], facts["algorithms"], facts["fit"]) == ("adapter", {"LoRA": 2}, None)
    assert [(module["rank"], module["scale"]) for module in facts["modules"]] == [(4, 0.5), (8, 3)]
    assert (facts["trigger_words"], facts["frequent_tags"]) == (["inkstyle"], ["inkstyle", "portrait", "cat"])
    assert facts["training"] == {"steps": "1500"}
    assert facts["blocks"] == [
        {"stack": "double_blocks", "index": block, "change": pytest.approx(rms(change), rel=1e-4)}
        for block, change in changes.items()
    ]


def test_the_chart_has_a_column_for_each_block_and_a_gap_for_one_left_out(tmp_path):
    path, _ = kohya_adapter(tmp_path / "ink.safetensors")
    *_, top, _, _, bottom, axis = succeed("inspect", path, encoding="ascii").out.splitlines()
    columns = [axis.index(block) for block in "012"]
    assert [top[column] for column in columns] == [" ", " ", "#"]
    assert [bottom[column] != " " for column in columns] == [True, False, True]


@pytest.mark.parametrize("text", ["[1", "[[]]", '{"a": 1}', '{"a": {"b": "c"}}', "[" * 5000, "NaN"])
def test_malformed_training_records_are_passed_over(text, tmp_path):
    keys = ["ss_tag_frequency", "software", "training_info", "trigger_words"]
    path, _ = kohya_adapter(tmp_path / "ink.safetensors", dict.fromkeys(keys, text))
    assert "LoRA on 2 modules" in succeed("inspect", path, "-v").out


def test_an_adapter_that_cannot_be_merged_is_still_described(tmp_path):
    pair, _ = lora_pair("model.layers.0.self_attn.q_proj", 256, 256)
    adapter = write_peft(tmp_path / "a", pair, r=4, lora_alpha=8, init_lora_weights="pissa")
    facts = succeed("inspect", adapter, "--json").json
    assert (facts["modules"][0]["rank"], facts["modules"][0]["scale"]) == (4, None)
    assert "pissa" in facts["warnings"][0].lower()
    outcome = run("inspect", adapter, "-m", SAMPLE_MODEL)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)


def test_an_adapter_that_fits_is_measured_against_the_weights():
    fit = succeed("inspect", SAMPLE_ADAPTER, "-m", SAMPLE_MODEL, "--json").json["fit"]
    factors = read_tensors(SAMPLE_ADAPTER / "adapter_model.safetensors")
    up, down = (factors[f"base_model.model.model.layers.1.mlp.up_proj.lora_{half}.weight"].values for half in "BA")
    expected = rms(2 * up @ down) / rms(read_tensors(SAMPLE_MODEL)["blk.1.ffn_up.weight"].values)
    changes = {tensor["name"]: tensor["change"] for tensor in fit["tensors"]}
    assert (fit["fits"], len(changes)) == (True, 14)
    assert changes["blk.1.ffn_up.weight"] == pytest.approx(expected, rel=0.1)  # from a sample of the rows
    assert "blk.*.ffn_up.weight" in succeed("inspect", SAMPLE_ADAPTER, "-m", SAMPLE_MODEL).out


def test_an_adapter_that_does_not_fit(tmp_path):
    tensors = (
        lora_pair("model.layers.0.mlp.up_proj", 512, 256)[0] | lora_pair("model.layers.7.mlp.up_proj", 512, 256)[0]
    )
    outcome = run("inspect", write_peft(tmp_path / "a", tensors, r=4, lora_alpha=8), "-m", SAMPLE_MODEL, "--json")
    fit = outcome.json["fit"]
    assert (outcome.status, fit["fits"]) == (1, False)
    assert [tensor["name"] for tensor in fit["tensors"]] == ["blk.0.ffn_up.weight"]
    assert {"layers.7" in key["key"] for key in fit["unmatched"]} == {True}


def test_a_model_and_what_was_merged_into_it():
    succeed(*SAMPLE, "--strength", "0.5", "-o", "merged.gguf")
    facts = succeed("inspect", "merged.gguf", "--json").json
    quantized = [stored for stored in read_tensors(SAMPLE_MODEL).values() if stored.type == "Q4_0"]
    sizes = {"weights": sum(one.values.size for one in quantized), "bytes": sum(len(one.data) for one in quantized)}
    assert (facts["kind"], facts["family"]) == ("model", "llama")
    assert facts["types"][0] == {"type": "Q4_0", "tensors": 16, **sizes}
    assert "adapter at strength 0.5" in succeed("inspect", "merged.gguf", "-v").out


@pytest.mark.parametrize(
    ("content", "code"),
    [(None, "not_found"), (b"<html>" * 9, "invalid_file"), (SAMPLE_MODEL.read_bytes()[:99999], "truncated")],
    ids=["absent", "html", "cut off"],
)
def test_a_file_that_is_neither(content, code, tmp_path):
    if content:
        (tmp_path / "file").write_bytes(content)
    outcome = run("inspect", "file", "--json")
    assert (outcome.status, outcome.json["error"]["code"]) == (1, code)


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    outcome = run("inspect", SAMPLE_ADAPTER, "--plot", "chart.png")
    assert outcome.status == 1
    assert "lorabake[plot]" in outcome.err
