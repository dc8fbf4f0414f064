"""`verify` on files that other code merged, well and badly."""

import json

import pytest

from lorabake import LorabakeError, apply_lora, verify
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_peft
from support.merging import (
    DOWN,
    HF_DOWN,
    INNER,
    LLAMA_METADATA,
    UP,
    VOCABULARY,
    WIDTH,
    llama_gguf,
    llama_tensors,
    up_adapter,
)


@pytest.fixture
def base(tmp_path):
    return llama_gguf(tmp_path / "base.gguf")


def merge_elsewhere(base, changes, type_name="F16", **replaced):
    """Decodes, adds and stores, as llama-export-lora does."""
    stored = read_tensors(base)
    tensors = llama_tensors() | {name: (stored[name].values + change, type_name) for name, change in changes.items()}
    tensors = {name: entry for name, entry in (tensors | replaced).items() if entry is not None}
    return write_gguf(base.with_name("merged.gguf"), tensors, metadata=LLAMA_METADATA)


def test_our_own_merge(tmp_path, base):
    adapter, change = up_adapter(tmp_path / "style")
    merged = apply_lora(base, adapter, tmp_path / "out.gguf").output
    result = verify(base, adapter, merged)
    assert (result.ok, result.intact, result.adapters[0].verdict) == (True, 4, "present")
    expected = kept(read_tensors(base)[UP].values, read_tensors(merged)[UP].values, change)
    assert [(t.file, t.name, t.kept) for t in result.tensors] == [("out.gguf", UP, pytest.approx(expected, abs=0.1))]
    assert json.loads(json.dumps(result.to_dict()))["problems"] == []


@pytest.mark.parametrize(("times", "verdict"), [(0, "lost"), (-1, "lost"), (0.8, "present"), (2, "doubled")])
def test_how_many_times_the_change_is_there(tmp_path, base, times, verdict):
    adapter, change = up_adapter(tmp_path / "style")
    result = verify(base, adapter, merge_elsewhere(base, {UP: times * change}))
    assert result.adapters[0].kept == pytest.approx(times, abs=0.01)
    assert (result.adapters[0].verdict, result.ok) == (verdict, verdict == "present")
    assert (result.tensors[0].type_in, result.tensors[0].type_out) == ("Q4_0", "F16")


def test_requantizing_loses_a_light_adapter(tmp_path, base):
    adapter, change = up_adapter(tmp_path / "style")
    assert verify(base, adapter, merge_elsewhere(base, {UP: change}, "Q4_0")).problems[0].startswith("style is lost")


def test_heavy_adapter_does_not_hide_a_lost_light_one(tmp_path, base):
    (heavy, change), (light, _) = up_adapter(tmp_path / "heavy", 1e-2, seed=1), up_adapter(tmp_path / "light", seed=2)
    result = verify(base, [heavy, light], merge_elsewhere(base, {UP: change}))
    assert [adapter.kept for adapter in result.adapters] == pytest.approx([1, 0], abs=0.01)
    assert not result.ok


def test_tensor_that_a_tool_skipped(tmp_path, base):
    adapter, change = up_adapter(tmp_path / "style", 1e-2, more=lora_pair(HF_DOWN, WIDTH, INNER)[0])
    assert verify(base, adapter, merge_elsewhere(base, {UP: change})).problems == [f"style is lost in {DOWN}."]


def test_untouched_tensors_converted_altered_or_missing(tmp_path, base):
    adapter, change = up_adapter(tmp_path / "style")
    result = verify(base, adapter, merge_elsewhere(base, {UP: change, DOWN: 0}))
    assert (result.ok, result.converted, result.intact) == (True, [DOWN], 3)

    norm = llama_tensors()["blk.0.ffn_norm.weight"]
    norm[-1] += 1e-6
    damage = {"blk.0.ffn_norm.weight": norm, "output_norm.weight": None}
    result = verify(base, adapter, merge_elsewhere(base, {UP: change, DOWN: normal(9, WIDTH, INNER) / 10}, **damage))
    assert (result.ok, result.converted, result.missing) == (False, [], ["output_norm.weight"])
    assert set(result.altered) == {DOWN, "blk.0.ffn_norm.weight"}


def test_change_to_the_head_that_leaked_into_a_tied_embedding(tmp_path, base):
    factors, change = lora_pair("lm_head", VOCABULARY, WIDTH, deviation=0.05)
    adapter = write_peft(tmp_path / "head", factors, r=4, lora_alpha=4)
    result = verify(base, adapter, merge_elsewhere(base, {"token_embd.weight": change}))
    assert (result.adapters[0].verdict, result.altered, result.ok) == ("present", ["token_embd.weight"], False)


def test_unrelated_file(tmp_path, base):
    with pytest.raises(LorabakeError, match="none of the tensors") as caught:
        verify(base, up_adapter(tmp_path / "style")[0], write_gguf(tmp_path / "other.gguf", {"x": normal(0, 4)}))
    assert caught.value.code == "wrong_model"
