"""`verify` on files that other code merged, well and badly."""

import json

import ml_dtypes
import numpy as np
import pytest

from lorabake import Adapter, LorabakeError, apply_lora, verify
from support.command import run
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors
from support.merging import (
    DOWN,
    HF_DOWN,
    HF_UP,
    INNER,
    LLAMA_METADATA,
    UP,
    VOCABULARY,
    WIDTH,
    hf_folder,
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


@pytest.mark.parametrize("type_name", ["F16", "Q4_0"])
@pytest.mark.parametrize("damage", ["zeros", "other rows", "another tensor"])
def test_a_ruined_tensor_is_not_excused_by_being_touched(tmp_path, base, type_name, damage):
    adapter, change = up_adapter(tmp_path / "style")
    values = read_tensors(base)[UP].values + change
    values[INNER // 2 :] = {"zeros": 0, "other rows": values[: INNER // 2], "another tensor": normal(9, WIDTH)}[damage]
    result = verify(base, adapter, merge_elsewhere(base, {}, **{UP: (values, type_name)}))
    assert (result.ok, result.altered) == (False, [UP])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", [UP, DOWN])
def test_one_value_that_is_not_finite(tmp_path, base, name, value):
    adapter, change = up_adapter(tmp_path / "style")
    values = (read_tensors(base)[name].values + (change if name == UP else 0)).astype(np.float16)
    values[-1, -1] = value
    result = verify(base, adapter, merge_elsewhere(base, {UP: change}, **{name: values}))
    assert (result.ok, result.altered, result.converted) == (False, [name], [])


@pytest.mark.parametrize(("value", "is_altered"), [(0, False), (1, True)])
def test_a_tensor_of_zeros_in_another_type(tmp_path, value, is_altered):
    tensors = llama_tensors() | {"output_norm.weight": np.zeros(WIDTH, np.float32)}
    base, (adapter, change) = write_gguf(tmp_path / "base.gguf", tensors), up_adapter(tmp_path / "style")
    merged = merge_elsewhere(base, {UP: change}, **{"output_norm.weight": np.full(WIDTH, value, np.float16)})
    assert verify(base, adapter, merged).altered == ["output_norm.weight"] * is_altered


@pytest.mark.parametrize("type_name", ["BF16", "Q8_0", "Q4_0", "Q2_K", "MXFP4"])
@pytest.mark.parametrize("rms", [2e-4, 5e-3, 0.5])
def test_no_honest_rounding_counts_as_damage(tmp_path, type_name, rms):
    base, (adapter, _) = llama_gguf(tmp_path / "base.gguf", type_name), up_adapter(tmp_path / "style", rms)
    merged = apply_lora(base, adapter, tmp_path / "out.gguf", rounding="stochastic").output
    assert verify(base, adapter, merged).problems == []


def test_a_new_head_must_be_the_adapters_own(tmp_path):
    base, head = hf_folder(tmp_path / "base"), normal(1, 3, WIDTH)
    adapter, _ = up_adapter(tmp_path / "style", more={"score.weight": head}, modules_to_save=["score"])
    file = apply_lora(base, adapter, tmp_path / "out").output / "model.safetensors"
    assert verify(base, adapter, tmp_path / "out").ok
    tensors = {name: one.values.astype(np.float32) for name, one in read_tensors(file).items()}
    write_safetensors(file, tensors | {"score.weight": normal(2, 3, WIDTH)})
    assert verify(base, adapter, tmp_path / "out").altered == ["score.weight"]


def test_change_to_the_head_that_leaked_into_a_tied_embedding(tmp_path, base):
    factors, change = lora_pair("lm_head", VOCABULARY, WIDTH, deviation=0.05)
    adapter = write_peft(tmp_path / "head", factors, r=4, lora_alpha=4)
    result = verify(base, adapter, merge_elsewhere(base, {"token_embd.weight": change}))
    assert (result.adapters[0].verdict, result.altered, result.ok) == ("present", ["token_embd.weight"], False)


def test_unrelated_file(tmp_path, base):
    with pytest.raises(LorabakeError, match="none of the tensors") as caught:
        verify(base, up_adapter(tmp_path / "style")[0], write_gguf(tmp_path / "other.gguf", {"x": normal(0, 4)}))
    assert caught.value.code == "wrong_model"


LAYERS = [f"blk.{layer}.ffn_up.weight" for layer in range(30)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Thirty layers, so that one is a small part of them: their originals, the Q4_0 base, an adapter, its changes."""
    folder = tmp_path_factory.mktemp("deep")
    originals = {name: normal(seed, 48, WIDTH) for seed, name in enumerate(LAYERS)}
    pairs = [lora_pair(f"model.layers.{i}.mlp.up_proj", 48, WIDTH, seed=i, deviation=0.01) for i in range(len(LAYERS))]
    adapter = write_peft(folder / "style", {k: v for pair, _ in pairs for k, v in pair.items()}, r=4, lora_alpha=8)
    changes = {name: 2 * product for name, (_, product) in zip(LAYERS, pairs, strict=True)}
    return originals, write_layers(folder / "base.gguf", originals, "Q4_0"), adapter, changes


def write_layers(path, values, type_name="F16"):
    tensors = {name: (one, type_name) for name, one in values.items()}
    return write_gguf(path, tensors, metadata=LLAMA_METADATA | {"llama.block_count": len(LAYERS)})


@pytest.mark.parametrize(("factor", "fault"), [(0, "lost"), (300, "too strong")])
def test_one_tensor_of_many_fails_the_file(tmp_path, deep, factor, fault):
    _, base, adapter, _ = deep
    merged = apply_lora(base, Adapter(adapter, rules={r"blk\.29\.": factor}), tmp_path / "out.gguf").output
    result = verify(base, adapter, merged)
    assert (result.ok, result.misapplied, result.altered) == (False, [LAYERS[29]], [])
    assert f"style is {fault} in {LAYERS[29]}." in result.problems


@pytest.mark.parametrize("type_name", ["Q4_0", "Q2_K"])
def test_a_few_rows_of_zeros(tmp_path, deep, type_name):
    originals, base, adapter, changes = deep
    values = {name: originals[name] + changes[name] for name in LAYERS}
    values[LAYERS[7]][20:24] = 0
    assert verify(base, adapter, write_layers(tmp_path / "out.gguf", values, type_name)).altered == [LAYERS[7]]


@pytest.mark.parametrize("strength", [0.2, 1, 5, 20])
def test_an_undeclared_adapter_is_not_taken_for_the_bases_rounding_error(tmp_path, deep, strength):
    """At strength 5 it is as large as that error."""
    _, base, adapter, changes = deep
    stored, other = read_tensors(base), 2 * lora_pair("x", 48, WIDTH, seed=99, deviation=0.01)[1]
    values = {name: stored[name].values + changes[name] + strength * other for name in LAYERS}
    result = verify(base, adapter, write_layers(tmp_path / "out.gguf", values))
    assert (result.ok, result.altered) == (False, LAYERS)


def test_a_merge_from_the_bases_original_passes(tmp_path, deep):
    originals, base, adapter, changes = deep
    result = verify(base, adapter, write_layers(tmp_path / "out.gguf", {n: originals[n] + changes[n] for n in LAYERS}))
    assert (result.problems, result.conclusive) == ([], True)


def test_bf16_arithmetic_loses_a_part_of_the_smallest_changes_and_passes(tmp_path):
    originals = {name: normal(seed, 256, WIDTH).astype(ml_dtypes.bfloat16) for seed, name in enumerate(LAYERS[:3])}
    tensors, merged = {}, {}
    for layer, (name, deviation) in enumerate(zip(originals, (0.0026, 0.005, 0.008), strict=True)):
        pair, change = lora_pair(f"model.layers.{layer}.mlp.up_proj", 256, WIDTH, seed=layer, deviation=deviation)
        tensors |= pair
        merged[name] = (originals[name].astype(np.float64) + change).astype(ml_dtypes.bfloat16)
    adapter, base = write_peft(tmp_path / "style", tensors, r=4, lora_alpha=4), tmp_path / "base.gguf"
    for type_name in ("F16", "Q8_0"):
        write_layers(base, originals, type_name)
        result = verify(base, adapter, write_layers(tmp_path / "out.gguf", merged, type_name))
        assert 0.2 < result.tensors[0].kept < 0.5
        assert (result.problems, result.undecided, result.conclusive) == ([], [LAYERS[0]], False)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("name", ["token_embd.weight", "output.weight"])
def test_a_quantized_file_that_lacks_trained_tokens_or_a_saved_head(tmp_path, name, type_name):
    tables = {"token_embd.weight": normal(1, VOCABULARY, WIDTH), "output.weight": normal(6, VOCABULARY, WIDTH)}
    tensors = llama_tensors() | {key: (values, type_name) for key, values in tables.items()}
    base = write_gguf(tmp_path / "base.gguf", tensors, metadata=LLAMA_METADATA)
    trained = tables[name] + normal(7, VOCABULARY, WIDTH, deviation=0.003)
    if name == "output.weight":
        more, config = {"lm_head.weight": trained}, {"modules_to_save": ["lm_head"]}
    else:
        more = {"model.embed_tokens.token_adapter.trainable_tokens_delta": trained[[9, 2]]}
        config = {"trainable_token_indices": [9, 2]}
    adapter, plain = up_adapter(tmp_path / "style", more=more, **config)[0], up_adapter(tmp_path / "plain")[0]
    good = verify(base, adapter, apply_lora(base, adapter, tmp_path / "good.gguf").output)
    assert (good.ok, good.conclusive) == (True, True)
    bad = verify(base, adapter, apply_lora(base, plain, tmp_path / "bad.gguf").output)
    assert bad.problems == [f"style is lost in {name}."]


def test_a_new_head_in_another_type(tmp_path):
    base, head = hf_folder(tmp_path / "base"), normal(1, 3, WIDTH)
    adapter, _ = up_adapter(tmp_path / "style", more={"score.weight": head}, modules_to_save=["score"])
    file = apply_lora(base, adapter, tmp_path / "out").output / "model.safetensors"
    tensors = {name: one.values.astype(np.float32) for name, one in read_tensors(file).items()}
    for stored, altered in ((head, []), (head * [[1], [1.02], [1]], ["score.weight"]), (head[:2], ["score.weight"])):
        write_safetensors(file, tensors | {"score.weight": stored.astype(np.float16)})
        assert verify(base, adapter, tmp_path / "out").altered == altered


@pytest.mark.parametrize(("times", "fault"), [(0.8, "too weak"), (1.15, "too strong")])
def test_a_strength_that_no_rounding_explains(tmp_path, base, times, fault):
    adapter, change = up_adapter(tmp_path / "heavy", 2e-3)
    result = verify(base, adapter, merge_elsewhere(base, {UP: times * change}))
    assert result.problems == [f"heavy is {fault} in {UP}."]


def test_one_expert_of_many_that_a_tool_skipped(tmp_path, base):
    adapter, _ = up_adapter(tmp_path / "style", 5e-4)
    factors = lora_pair(HF_UP, INNER, WIDTH, deviation=(5e-4 / 4) ** 0.5)[0]
    factors[f"{HF_UP}.lora_B.weight"][96:128] = 0
    merged = apply_lora(base, write_peft(tmp_path / "less", factors, r=4, lora_alpha=8), tmp_path / "out.gguf").output
    assert verify(base, adapter, merged).problems == [f"style is lost in some rows of {UP}."]


def test_a_tensor_too_small_to_judge_is_not_verified(tmp_path, base):
    """Its change flips a few quants at most, so it may well be missing."""
    faint = lora_pair(HF_DOWN, WIDTH, INNER, deviation=1e-4)[0]
    adapter, _ = up_adapter(tmp_path / "style", more=faint)
    merged = apply_lora(base, adapter, tmp_path / "out.gguf").output
    result = verify(base, adapter, merged)
    assert (result.ok, result.conclusive, result.undecided) == (True, False, [DOWN])
    outcome = run("verify", "-m", base, "--lora", adapter, "--merged", merged)
    assert (outcome.status, "Verified" in outcome.out, DOWN in outcome.out) == (0, False, True)
