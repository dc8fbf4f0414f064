"""`lorabake convert` and `lorabake layout`."""

import json
import shutil

import gguf
import numpy as np
import pytest

from lorabake import _core
from support.command import SAMPLE, SAMPLE_ADAPTER, SAMPLE_MODEL, run, succeed
from support.files import lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors

LAYER = "model.layers.0"
QUERY, VALUE = f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.v_proj"
EMBEDDING = {
    "model.embed_tokens.lora_embedding_A": normal(1, 4, 40),
    "model.embed_tokens.lora_embedding_B": normal(2, 32, 4),
}


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decoder(path, architecture="llama", is_tied=False, **more):
    shapes = {"token_embd": (40, 32), "blk.0.attn_norm": (32,), "blk.0.attn_output": (32, 48)}
    shapes |= more or {"blk.0.attn_q": (48, 32), "blk.0.attn_k": (24, 32), "blk.0.attn_v": (24, 32)}
    shapes |= {} if is_tied else {"output": (40, 32)}
    sizes = {"block_count": 1, "embedding_length": 32, "attention.head_count": 4, "attention.head_count_kv": 2}
    sizes |= {"attention.key_length": 12, "attention.value_length": 12}
    tensors = {f"{name}.weight": normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    return write_gguf(path, tensors, architecture, {f"{architecture}.{key}": size for key, size in sizes.items()})


def changes_for_llama_cpp(path):
    """What llama.cpp adds to each tensor."""
    fields = gguf.GGUFReader(path).fields
    assert (fields["general.type"].contents(), fields["adapter.type"].contents()) == ("adapter", "lora")
    assert "adapter.lora.alpha" not in fields
    factors = {name: stored.values for name, stored in read_tensors(path).items()}
    pairs = {name[:-7]: (a, factors[name[:-1] + "b"]) for name, a in factors.items() if name.endswith(".lora_a")}
    return {name: a @ b.T if name == "token_embd.weight" else b @ a for name, (a, b) in pairs.items()}


def merged_bytes(model, adapter, tmp_path):
    succeed("-m", model, "--lora", adapter, "-o", "merged.gguf", "--force")
    return {name: stored.data for name, stored in read_tensors(tmp_path / "merged.gguf").items()}


@pytest.mark.parametrize(("type_name", "tolerance"), [("f32", 1e-8), ("f16", 1e-5), ("bf16", 1e-4)])
def test_scale_strength_rope_order_and_the_token_table(type_name, tolerance, tmp_path):
    pair, product = lora_pair(QUERY, 48, 32)
    adapter = write_peft(tmp_path / "style", pair | EMBEDDING, r=4, lora_alpha=6, use_rslora=True)
    succeed("convert", "-m", decoder(tmp_path / "base.gguf"), "--lora-scaled", adapter, "0.5", "--type", type_name)
    changes = changes_for_llama_cpp(tmp_path / "style-lora.gguf")
    down, up = EMBEDDING.values()
    rope_order = product.reshape(4, 2, 6, 32).swapaxes(1, 2).reshape(48, 32)
    assert set(changes) == {"blk.0.attn_q.weight", "token_embd.weight"}
    np.testing.assert_allclose(changes["blk.0.attn_q.weight"], 1.5 * rope_order, rtol=0, atol=tolerance)
    np.testing.assert_allclose(changes["token_embd.weight"], 1.5 * (up @ down).T, rtol=0, atol=tolerance)
    assert {stored.type for stored in read_tensors(tmp_path / "style-lora.gguf").values()} == {type_name.upper()}


@pytest.mark.parametrize("type_name", ["F16", "Q6_K", "Q4_0"])
def test_a_saved_token_table_is_dropped_only_if_every_row_is_the_models_own(type_name, tmp_path):
    table = normal(0, 1100, 256)
    table[7] *= 1e-18
    tensors = {"token_embd.weight": (table, type_name), "output.weight": normal(1, 1100, 256)}
    model = write_gguf(tmp_path / "base.gguf", tensors, "qwen3")
    pair, product = lora_pair("model.embed_tokens", 256, 1100, suffixes=("lora_embedding_A", "lora_embedding_B"))
    saved = {"model.embed_tokens.base_layer.weight": table, "lm_head.weight": tensors["output.weight"]}
    succeed("convert", "-m", model, "--lora", write_peft(tmp_path / "a", pair | saved, r=4, lora_alpha=8))
    (change,) = changes_for_llama_cpp(tmp_path / "a-lora.gguf").values()
    np.testing.assert_allclose(change, 2 * product.T, rtol=0, atol=1e-8)

    table[1099] = normal(2, 256)
    outcome = run("convert", "-m", model, "--lora", write_peft(tmp_path / "b", pair | saved, r=4, lora_alpha=8))
    assert (outcome.status, "token_embd.weight" in outcome.err) == (1, True)


def test_parts_of_a_fused_tensor_and_several_adapters_are_joined_by_rank(tmp_path):
    model = decoder(tmp_path / "base.gguf", "qwen3", **{"blk.0.attn_qkv": (96, 32)})
    (query, query_change), (value, value_change) = lora_pair(QUERY, 48, 32), lora_pair(VALUE, 24, 32, seed=1)
    second, second_change = lora_pair(VALUE, 24, 32, rank=3, seed=2)
    write_peft(tmp_path / "first", query | value, r=4, lora_alpha=8)
    write_peft(tmp_path / "second", second, r=3, lora_alpha=1)
    succeed("convert", "-m", model, "--lora", "first,second", "-o", "both.gguf")
    expected = np.vstack([2 * query_change, np.zeros((24, 32)), 2 * value_change + second_change / 3])
    np.testing.assert_allclose(
        changes_for_llama_cpp(tmp_path / "both.gguf")["blk.0.attn_qkv.weight"], expected, atol=1e-8
    )
    assert read_tensors(tmp_path / "both.gguf")["blk.0.attn_qkv.weight.lora_a"].values.shape == (11, 32)


def test_experts_get_a_leading_axis_and_those_left_out_get_zeros(tmp_path):
    model = decoder(tmp_path / "base.gguf", "qwen3moe", **{"blk.0.ffn_up_exps": (3, 20, 32)})
    (first, first_change), (last, last_change) = (
        lora_pair(f"{LAYER}.mlp.experts.{expert}.up_proj", 20, 32, seed=expert) for expert in (0, 2)
    )
    succeed("convert", "-m", model, "--lora", write_peft(tmp_path / "a", first | last, r=4, lora_alpha=2))
    expected = 0.5 * np.stack([first_change, np.zeros((20, 32)), last_change])
    np.testing.assert_allclose(
        changes_for_llama_cpp(tmp_path / "a-lora.gguf")["blk.0.ffn_up_exps.weight"], expected, atol=1e-8
    )
    assert read_tensors(tmp_path / "a-lora.gguf")["blk.0.ffn_up_exps.weight.lora_a"].values.shape == (3, 4, 32)


@pytest.mark.parametrize(
    ("tensors", "config", "model", "words"),
    [
        ({f"{QUERY}.lora_magnitude_vector": np.ones(48, np.float32)}, {"use_dora": True}, {}, "DoRA"),
        ({f"{LAYER}.input_layernorm.weight": normal(0, 32)}, {"modules_to_save": ["input_layernorm"]}, {}, "attn_norm"),
        ({"score.weight": normal(0, 2, 32)}, {"modules_to_save": ["score"]}, {}, "score.weight"),
        (EMBEDDING, {}, {"is_tied": True}, "one tensor"),
        (lora_pair("lm_head", 40, 32)[0], {}, {"is_tied": True}, "one tensor"),
        (
            lora_pair("blk.0.attn_kv_a_mqa", 8, 32)[0],
            {},
            {"blk.0.attn_q": (48, 32), "blk.0.attn_kv_a_mqa": (8, 32)},
            "never use",
        ),
        ({f"{QUERY}.lora_B.weight": np.full((48, 4), np.nan, np.float32)}, {}, {}, "NaN"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_refused_by_name(tensors, config, model, words, tmp_path):
    adapter = write_peft(tmp_path / "a", lora_pair(QUERY, 48, 32)[0] | tensors, r=4, lora_alpha=8, **config)
    outcome = run("convert", "-m", decoder(tmp_path / "base.gguf", **model), "--lora", adapter, "-o", "out.gguf")
    assert outcome.status == 1
    assert words in outcome.err
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("config", "needs_scale"),
    [
        ({"lora_alpha": 16}, False),
        ({"lora_alpha": 10, "use_rslora": True, "alpha_pattern": {"q_proj": 0.7}}, None),
        ({"lora_alpha": 1, "alpha_pattern": {"q_proj": 0}}, True),
    ],
)
def test_a_self_contained_file_merges_to_the_same_bytes(config, needs_scale, tmp_path):
    tensors = lora_pair(QUERY, 256, 256, rank=7)[0] | lora_pair(VALUE, 128, 256, rank=7, seed=1)[0]
    for module, rows in ((QUERY, 256), (VALUE, 128)):
        tensors[f"{module}.lora_magnitude_vector"] = np.full(rows, 0.32, np.float32)
    adapter = write_peft(tmp_path / "a", tensors, r=7, use_dora=True, base_model_name_or_path="org/base", **config)
    succeed("convert", "--lora", adapter, "-o", "one.safetensors")
    written = read_tensors(tmp_path / "one.safetensors")
    scale = config["lora_alpha"] / (7**0.5 if config.get("use_rslora") else 7)
    assert written[f"base_model.model.{VALUE}.alpha"].values / 7 == pytest.approx(scale, rel=1e-6)
    assert needs_scale in (None, any(name.endswith(".scale") for name in written))
    assert merged_bytes(SAMPLE_MODEL, "one.safetensors", tmp_path) == merged_bytes(SAMPLE_MODEL, adapter, tmp_path)
    assert succeed("inspect", "one.safetensors", "--json").json["declared_base"] == "org/base"


def test_a_config_in_the_header_becomes_alpha_tensors_and_other_metadata_stays(tmp_path):
    header = {"lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.lora_alpha": 12})}
    write_safetensors(tmp_path / "a.safetensors", lora_pair("transformer.x", 8, 6)[0], header | {"trigger_word": "ink"})
    succeed("convert", "--lora", "a.safetensors", "-o", "b.safetensors")
    facts = succeed("inspect", "b.safetensors", "--json").json
    assert read_tensors(tmp_path / "b.safetensors")["transformer.x.alpha"].values == 12
    assert (facts["modules"][0]["scale"], facts["trigger_words"]) == (3, ["ink"])
    assert b"lora_adapter_metadata" not in (tmp_path / "b.safetensors").read_bytes()


def test_a_quantized_gguf_adapter_becomes_safetensors(tmp_path):
    factors = {"token_embd.weight.lora_a": normal(1, 259, 32), "token_embd.weight.lora_b": normal(2, 256, 32)}
    factors |= {"blk.0.attn_k.weight.lora_a": normal(3, 32, 256), "blk.0.attn_k.weight.lora_b": normal(4, 128, 32)}
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 5.0}
    write_gguf(tmp_path / "a.gguf", {name: (values, "Q8_0") for name, values in factors.items()}, metadata=metadata)
    succeed("convert", "--lora", "a.gguf", "-o", "a.safetensors")
    assert merged_bytes(SAMPLE_MODEL, "a.safetensors", tmp_path) == merged_bytes(SAMPLE_MODEL, "a.gguf", tmp_path)


@pytest.mark.parametrize("output", ["x.safetensors", "x.gguf"])
def test_skipped_keys_are_left_out_and_reported(output, tmp_path):
    good, change = lora_pair(VALUE, 128, 256)
    bad = lora_pair("model.layers.7.self_attn.v_proj", 128, 256)[0] | lora_pair(QUERY, 200, 256)[0]
    whole = write_peft(tmp_path / "whole", good | bad, r=4, lora_alpha=12)
    arguments = ("convert", "-m", SAMPLE_MODEL, "--lora", whole, "-o", output, "--json")
    assert "--skip-unmatched" in run(*arguments).json["error"]["message"]
    report = succeed(*arguments, "--skip-unmatched").json
    assert sorted(entry["key"] for entry in report["unmatched"]) == sorted(f"base_model.model.{key}" for key in bad)
    assert ["skipped 4 keys" in warning for warning in report["warnings"]] == [True]
    written = {name: stored.values for name, stored in read_tensors(tmp_path / output).items()}
    if output == "x.gguf":
        (found,) = changes_for_llama_cpp(tmp_path / output).values()
    else:
        alpha, down, up = (written.pop(name) for name in sorted(written))
        found = alpha / 4 * up @ down
    np.testing.assert_allclose(found, 3 * change, rtol=1e-4, atol=1e-6)
    assert not succeed("-m", SAMPLE_MODEL, "--lora", output, "-o", "merged.gguf", "--json").json["unmatched"]


def test_skipping_without_a_model_warns_that_nothing_is_skipped():
    report = succeed("convert", "--lora", SAMPLE_ADAPTER, "-o", "x.safetensors", "--skip-unmatched", "--json").json
    assert report["warnings"] == ["Without a model, no key is matched, renamed or skipped. Give the model with -m."]


def test_saved_modules_need_the_model(tmp_path):
    saved = {f"{LAYER}.input_layernorm.weight": normal(0, 256)}
    adapter = write_peft(tmp_path / "a", saved, r=4, lora_alpha=8, modules_to_save=["input_layernorm"])
    assert "-m" in run("convert", "--lora", adapter, "-o", "one.safetensors").err
    succeed("convert", "--lora", adapter, "-m", SAMPLE_MODEL, "-o", "one.safetensors")
    assert merged_bytes(SAMPLE_MODEL, "one.safetensors", tmp_path) == merged_bytes(SAMPLE_MODEL, adapter, tmp_path)


def mlx_embedding(folder):
    folder.mkdir()
    factors = {"model.embed_tokens.lora_a": normal(1, 40, 4), "model.embed_tokens.lora_b": normal(2, 4, 32)}
    write_safetensors(folder / "adapters.safetensors", factors)
    (folder / "adapter_config.json").write_text('{"fine_tune_type": "lora", "lora_parameters": {"rank": 4}}')
    return folder


def trained_tokens(folder):
    rows = {"model.embed_tokens.trainable_tokens_delta": normal(1, 1, 32)}
    return write_peft(folder, rows, peft_type="TRAINABLE_TOKENS", token_indices=[3])


@pytest.mark.parametrize("write", [mlx_embedding, trained_tokens])
def test_a_change_that_a_tied_head_shares_needs_the_model(write, tmp_path):
    """Without its config it would reach the embedding alone."""
    convert = ["convert", "--lora", write(tmp_path / "a"), "-o", "one.safetensors"]
    assert "Give the model with -m" in run(*convert).err
    assert "as one" in run(*convert, "-m", decoder(tmp_path / "tied.gguf", is_tied=True)).err
    succeed(*convert, "-m", decoder(tmp_path / "base.gguf"))
    assert merged_bytes("base.gguf", "one.safetensors", tmp_path) == merged_bytes("base.gguf", "a", tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--lora", SAMPLE_ADAPTER],
        [*SAMPLE, "-o", "a.bin"],
        [*SAMPLE, "--strength", "0"],
        [*SAMPLE, "--strength", "2", "-o", "a.safetensors"],
        [*SAMPLE, "--lora", SAMPLE_ADAPTER, "-o", "a.safetensors"],
    ],
)
def test_requests_that_make_no_sense(arguments, tmp_path):
    assert run("convert", *arguments).status == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [["convert", "--lora", SAMPLE_ADAPTER], ["layout"]])
def test_an_output_replaces_no_input_and_an_earlier_output_only_by_force(command, tmp_path):
    shutil.copy(SAMPLE_MODEL, "base.gguf")
    (tmp_path / "out.gguf").write_text("earlier")
    assert run(*command, "-m", "base.gguf", "-o", "base.gguf", "--force").status == 1
    assert run(*command, "-m", "base.gguf", "-o", "out.gguf", "--json").json["error"]["code"] == "output_exists"
    assert (tmp_path / "base.gguf").read_bytes() == SAMPLE_MODEL.read_bytes()
    assert (tmp_path / "out.gguf").read_text() == "earlier"
    report = succeed(*command, "-m", "base.gguf", "-o", "out.gguf", "--force", "--json").json
    assert report["bytes_out"] == (tmp_path / "out.gguf").stat().st_size


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_layout_file_refuses_both_sides_of_a_tie_and_nothing_else(is_tied, tmp_path):
    succeed("layout", "-m", decoder(tmp_path / "base.gguf", is_tied=is_tied))
    layout = json.loads((tmp_path / "base.layout.json").read_text())
    targets = {name: one for part in layout["components"] for one in part["targets"] for name in one["names"]}
    assert (layout["format"], layout["architecture"]) == ("lorabake-layout", "llama")
    assert targets[f"{QUERY}.weight"]["placements"][0]["tensor"] == "blk.0.attn_q.weight"
    names = ["model.embed_tokens.weight", "token_embd.weight", "lm_head.weight", f"{QUERY}.weight"]
    assert ["refusal" in targets[name] for name in names] == [is_tied, is_tied, is_tied, False]

    # As an app would use it: on the stored tensors alone, which hold no second table.
    stored = _core.read_header(_core.Source.file("base.gguf")).tensors
    write_safetensors(tmp_path / "a.safetensors", lora_pair(QUERY, 48, 32)[0] | lora_pair("lm_head", 40, 32)[0])
    adapter = _core.AdapterData("a", _core.read_header(_core.Source.file("a.safetensors")).tensors)
    binding = _core.LoraModel({"model": stored}, json.dumps(layout)).add(adapter)
    assert binding.applied_keys == (2 if is_tied else 4)
    assert all("one tensor" in key.reason for key in binding.unmatched)
