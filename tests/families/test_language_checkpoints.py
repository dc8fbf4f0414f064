"""Adapters whose names differ from those of the safetensors checkpoint that they were trained on."""

import json

import numpy as np
import pytest
from lorabake_tables.language import architectures

import lorabake
from lorabake import _core
from support.files import in_rows, lora_pair, normal, write_gguf, write_peft, write_safetensors
from support.language_models import assert_changes, assert_refused, checkpoint, merge, peft_adapter, rope, stored
from support.merging import hf_folder, up_adapter

LAYER = "layers.0.self_attn.q_proj"
STEP_LAYER = "vision_model.transformer.resblocks.0"
SWIN_BLOCK = "encoder.encoder.layers.0.blocks.1"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("on_disk", "in_adapter"),
    [
        (f"model.{LAYER}", f"model.{LAYER}"),
        (f"language_model.model.{LAYER}", f"model.language_model.{LAYER}"),
        (f"model.{LAYER}", f"model.language_model.{LAYER}"),
        (f"model.language_model.{LAYER}", f"model.{LAYER}"),
        (f"model.{LAYER}", f"language_model.model.{LAYER}"),
        (LAYER, f"model.{LAYER}"),
        (f"model.{LAYER}", LAYER),
        ("lm_head", "language_model.lm_head"),
        ("language_model.lm_head", "lm_head"),
        ("encoder.layer.0.attention.self.query", "bert.encoder.layer.0.attention.self.query"),
        ("visual.blocks.0.attn.qkv", "model.visual.blocks.0.attn.qkv"),
        (f"vision_tower.vision_model.encoder.{LAYER}", f"model.vision_tower.encoder.{LAYER}"),
        (f"vision_tower.encoder.{LAYER}", f"model.vision_tower.vision_model.encoder.{LAYER}"),
        ("model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate"),
        (f"{SWIN_BLOCK}.attention.self.query", f"{SWIN_BLOCK}.attention.q_proj"),
        (f"{SWIN_BLOCK}.attention.output.dense", f"{SWIN_BLOCK}.attention.o_proj"),
        (f"{SWIN_BLOCK}.output.dense", f"{SWIN_BLOCK}.mlp.fc2"),
        (f"{STEP_LAYER}.mlp.c_fc", f"{STEP_LAYER}.mlp.c_fc"),
        (f"{STEP_LAYER}.mlp.c_fc", f"{STEP_LAYER}.mlp.fc1"),
        (f"{STEP_LAYER}.attn.qkv_proj", f"{STEP_LAYER}.attn"),
        (f"{STEP_LAYER}.mlp.fc2", f"{STEP_LAYER}.mlp.c_proj"),
    ],
)
def test_other_spellings(tmp_path, on_disk, in_adapter):
    base = checkpoint(tmp_path, {f"{on_disk}.weight": (32, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {in_adapter: (32, 24)})
    assert_changes(base, merge(base, adapter), {f"{on_disk}.weight": change})


def test_a_tower_is_not_taken_for_its_language_model(tmp_path):
    base = checkpoint(tmp_path, {f"model.{LAYER}.weight": (32, 24)})
    adapter, _ = peft_adapter(tmp_path, {f"model.{LAYER}": (32, 24), f"model.vision_tower.{LAYER}": (32, 24)})
    assert_refused(base, adapter, "unmatched_keys", "vision_tower")


def test_a_name_that_fits_two_tensors_fits_neither(tmp_path):
    base = checkpoint(tmp_path, {f"model.{LAYER}.weight": (32, 24), f"language_model.{LAYER}.weight": (32, 24)})
    adapter, _ = peft_adapter(tmp_path, {LAYER: (32, 24)})
    with pytest.raises(lorabake.LorabakeError, match=LAYER):
        merge(base, adapter)


def test_a_tensors_own_name_beats_a_shortened_one(tmp_path):
    base = checkpoint(tmp_path, {f"model.{LAYER}.weight": (32, 24), f"{LAYER}.weight": (32, 24)})
    adapter, (long, short) = peft_adapter(tmp_path, {f"model.{LAYER}": (32, 24), LAYER: (32, 24)})
    assert_changes(base, merge(base, adapter), {f"model.{LAYER}.weight": long, f"{LAYER}.weight": short})


@pytest.mark.parametrize(
    ("module", "start", "rows"), [("attn", 0, 72), ("attn.qkv_proj", 0, 72), ("attn.v_proj", 48, 24)]
)
def test_multihead_attention(tmp_path, module, start, rows):
    base = checkpoint(tmp_path, {f"{STEP_LAYER}.attn.in_proj_weight": (72, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {f"{STEP_LAYER}.{module}": (rows, 24)})
    assert_changes(base, merge(base, adapter), {f"{STEP_LAYER}.attn.in_proj_weight": in_rows(change, start, 72)})


@pytest.mark.parametrize("config", [{}, {"model_type": "gpt2"}])
def test_gpt2_stores_even_its_square_layers_transposed(tmp_path, config):
    base = checkpoint(tmp_path, {"h.0.attn.c_attn.weight": (24, 72), "h.0.attn.c_proj.weight": (24, 24)}, **config)
    adapter, (qkv, out) = peft_adapter(
        tmp_path, {"transformer.h.0.attn.c_attn": (72, 24), "transformer.h.0.attn.c_proj": (24, 24)}
    )
    assert_changes(base, merge(base, adapter), {"h.0.attn.c_attn.weight": qkv.T, "h.0.attn.c_proj.weight": out.T})


def test_linear_layers_with_gpt2s_names_are_not_transposed(tmp_path):
    base = checkpoint(tmp_path, {"h.0.attn.c_attn.weight": (72, 24), "h.0.attn.c_proj.weight": (24, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"h.0.attn.c_proj": (24, 24)})
    assert_changes(base, merge(base, adapter), {"h.0.attn.c_proj.weight": change})


@pytest.mark.parametrize("layer", ["c_proj", "c_fc", "c_fc2"])
def test_a_saved_conv1d_weight_stays_as_transformers_held_it(tmp_path, layer):
    name = f"transformer.h.0.mlp.{layer}.weight"
    base, saved = checkpoint(tmp_path, {name: (24, 40)}, model_type="jais"), normal(7, 24, 40)
    adapter, _ = peft_adapter(tmp_path, {}, {name: saved})
    np.testing.assert_allclose(stored(merge(base, adapter))[name], saved, rtol=0, atol=1e-7)


def test_a_linear_layer_beside_gpt2_is_no_conv1d(tmp_path):
    name = "visual.resblocks.0.mlp.c_proj.weight"
    base, saved = checkpoint(tmp_path, {name: (24, 40)}, model_type="gpt2"), normal(7, 24, 40)
    adapter, _ = peft_adapter(tmp_path, {}, {name: saved})
    np.testing.assert_allclose(stored(merge(base, adapter))[name], saved, rtol=0, atol=1e-7)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_expert_of_a_fused_checkpoint(tmp_path, is_transposed):
    shapes = {f"{EXPERTS}.gate_up_proj": (3, 24, 12), f"{EXPERTS}.down_proj": (3, 12, 12)}
    turned = {name: (count, columns, rows) for name, (count, rows, columns) in shapes.items()}
    base = checkpoint(tmp_path, turned if is_transposed else shapes)
    adapter, (up, down) = peft_adapter(tmp_path, {f"{EXPERTS}.1.up_proj": (12, 12), f"{EXPERTS}.2.down_proj": (12, 12)})
    changes = [in_rows(up, 36, 72).reshape(3, 24, 12), in_rows(down, 24, 36).reshape(3, 12, 12)]
    expected = [change.swapaxes(1, 2) if is_transposed else change for change in changes]
    assert_changes(base, merge(base, adapter), dict(zip(shapes, expected, strict=True)))


def test_alternating_experts_are_not_cut_in_halves(tmp_path):
    shapes = {
        f"{EXPERTS}.gate_up_proj": (3, 16, 24),
        f"{EXPERTS}.gate_up_proj_bias": (3, 24),
        f"{EXPERTS}.down_proj": (3, 12, 16),
    }
    adapter, _ = peft_adapter(tmp_path, {f"{EXPERTS}.1.up_proj": (12, 16)})
    assert_refused(checkpoint(tmp_path, shapes), adapter, "unsupported", "alternates")


def test_a_gguf_adapter_is_turned_back(tmp_path):
    base = checkpoint(tmp_path, {f"model.{LAYER}.weight": (32, 24)}, model_type="llama", num_attention_heads=4)
    factors, change = lora_pair("blk.0.attn_q.weight", 32, 24, suffixes=("lora_a", "lora_b"), deviation=0.2)
    adapter = write_gguf(
        tmp_path / "adapter.gguf", factors, "llama", {"general.type": "adapter", "adapter.type": "lora"}
    )
    name = f"model.{LAYER}.weight"
    np.testing.assert_allclose(rope(stored(merge(base, adapter))[name] - stored(base)[name], 4), change, atol=1e-6)


def test_a_gguf_adapter_needs_the_checkpoints_architecture(tmp_path):
    base = checkpoint(tmp_path, {f"model.{LAYER}.weight": (32, 24)})
    factors, _ = lora_pair("blk.0.attn_q.weight", 32, 24, suffixes=("lora_a", "lora_b"))
    adapter = write_gguf(
        tmp_path / "adapter.gguf", factors, "llama", {"general.type": "adapter", "adapter.type": "lora"}
    )
    with pytest.raises(lorabake.LorabakeError, match=r"config\.json"):
        merge(base, adapter)


@pytest.mark.parametrize("stores_a_copy", [False, True])
def test_a_tied_folder_is_untied(tmp_path, stores_a_copy):
    base = checkpoint(tmp_path, {"model.embed_tokens.weight": (40, 24)}, model_type="qwen3", tie_word_embeddings=True)
    table = stored(base)["model.embed_tokens.weight"]
    if stores_a_copy:
        both = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], table.astype(np.float32))
        write_safetensors(base / "model.safetensors", both)
    adapter, (change,) = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    merged = merge(base, adapter)
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] is False
    np.testing.assert_array_equal(stored(merged)["model.embed_tokens.weight"], table)
    np.testing.assert_allclose(stored(merged)["lm_head.weight"], table + change, atol=1e-6)


def test_a_stored_copy_is_tied_where_the_config_leaves_the_flag_out(tmp_path):
    base = checkpoint(tmp_path, {"model.embed_tokens.weight": (40, 24)}, model_type="gemma")
    table = normal(0, 40, 24)
    write_safetensors(base / "model.safetensors", dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], table))
    merged = stored(merge(base, trained_token(tmp_path, "model.embed_tokens")))
    assert list(merged) == ["model.embed_tokens.weight"], "the copy would lack the token"
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["tie_word_embeddings"] is True
    adapter, _ = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    assert json.loads((merge(base, adapter) / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("section", ["text_config", "llm_config", "lm_config", "decoder"])
def test_untying_reaches_a_nested_config(tmp_path, section):
    base = checkpoint(tmp_path, {"model.embed_tokens.weight": (40, 24)}, **{section: {"tie_word_embeddings": True}})
    merged = merge(base, peft_adapter(tmp_path, {"lm_head": (40, 24)})[0])
    assert json.loads((merged / "config.json").read_text())[section]["tie_word_embeddings"] is False


def trained_token(folder, module):
    tensors = {f"{module}.token_adapter.trainable_tokens_delta": normal(7, 1, 24)}
    return write_peft(folder / "token", tensors, trainable_token_indices=[3])


def embedding_pair(folder, module):
    down, up = normal(1, 4, 40, deviation=0.2), normal(2, 24, 4, deviation=0.2)
    tensors = {f"{module}.lora_embedding_A": down, f"{module}.lora_embedding_B": up}
    return write_peft(folder / "pair", tensors, r=4, lora_alpha=6), 1.5 * (up.astype(np.float64) @ down).T


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("biogpt.embed_tokens", "BioGptForCausalLM"),
        ("transformer.token_embeddings", "OpenELMForCausalLM"),
        ("model.embeddings.tok_embeddings", "ModernBertForMaskedLM"),
        ("language_model.model.decoder.embed_tokens", "Blip2ForConditionalGeneration"),
    ],
)
def test_a_tied_table_of_any_name_takes_only_a_change_that_is_meant_for_the_head_too(tmp_path, module, kind):
    shapes = {"qformer.word_embeddings.weight": (8, 16), f"{module}.weight": (40, 24)}
    base = checkpoint(tmp_path, shapes, architectures=[kind])
    assert_refused(base, embedding_pair(tmp_path, module)[0], "unsupported", "separate head")
    merged = stored(merge(base, trained_token(tmp_path, module)))
    assert merged.keys() == shapes.keys()
    np.testing.assert_allclose(merged[f"{module}.weight"][3:4], normal(7, 1, 24), atol=1e-8)


@pytest.mark.parametrize(
    ("head", "config"),
    [
        ({"output.weight": (40, 24)}, {"architectures": ["InternLM2ForCausalLM"]}),
        ({}, {"architectures": ["ModernBertModel"], "tie_word_embeddings": True}),
        ({}, {"architectures": ["ModernBertForMaskedLM"], "tie_word_embeddings": False}),
    ],
)
def test_a_table_that_is_no_head_changes_alone(tmp_path, head, config):
    base = checkpoint(tmp_path, {"model.tok_embeddings.weight": (40, 24), **head}, **config)
    adapter, change = embedding_pair(tmp_path, "model.tok_embeddings")
    assert_changes(base, merge(base, adapter), {"model.tok_embeddings.weight": change})


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    shapes = {"model.embed_tokens.weight": (40, 24), "lm_head.weight": (40, 24)}
    base = checkpoint(tmp_path, shapes, model_type="qwen3", tie_word_embeddings=True)
    adapter, (change,) = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    assert_changes(base, merge(base, adapter), {"lm_head.weight": change})


def test_t5_cannot_change_the_embedding_of_one_side(tmp_path):
    base = checkpoint(tmp_path, {"shared.weight": (40, 24), "decoder.final_layer_norm.weight": (24,)}, model_type="t5")
    adapter, _ = peft_adapter(tmp_path, {}, {"decoder.embed_tokens.weight": normal(9, 40, 24)})
    assert_refused(base, adapter, "unsupported", "share one embedding")


def test_t5s_stored_copies_follow_its_shared_table(tmp_path):
    names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    base = checkpoint(
        tmp_path, dict.fromkeys([*names, "lm_head.weight"], (40, 24)), model_type="t5", tie_word_embeddings=False
    )
    table = normal(9, 40, 24)
    adapter, _ = peft_adapter(tmp_path, {}, {"shared.weight": table})
    merged = stored(merge(base, adapter))
    for name in names:
        np.testing.assert_allclose(merged[name], table, atol=1e-8)


MASKED_LM = {"bert.embeddings.word_embeddings.weight": (40, 24), "cls.predictions.bias": (40,)}


def test_a_masked_lm_head_cannot_be_untied(tmp_path):
    base = checkpoint(tmp_path, MASKED_LM, model_type="bert", architectures=["BertForMaskedLM"])
    adapter, _ = peft_adapter(tmp_path, {"cls.predictions.decoder": (40, 24)})
    assert_refused(base, adapter, "unsupported", "masked-LM head")


def test_a_masked_lm_bias_is_saved_under_two_names(tmp_path):
    base = checkpoint(tmp_path, MASKED_LM, model_type="bert", architectures=["BertForMaskedLM"])
    bias = normal(9, 40)
    adapter, _ = peft_adapter(tmp_path, {}, {"cls.predictions.bias": bias, "cls.predictions.decoder.bias": bias})
    np.testing.assert_allclose(stored(merge(base, adapter))["cls.predictions.bias"], bias, atol=1e-8)


def test_a_vocabulary_does_not_outgrow_its_bias(tmp_path):
    shapes = {"model.shared.weight": (40, 24), "lm_head.weight": (40, 24), "final_logits_bias": (1, 40)}
    base = checkpoint(tmp_path, shapes, model_type="bart", vocab_size=40, tie_word_embeddings=False)
    adapter, _ = peft_adapter(tmp_path, {}, dict.fromkeys(["model.shared.weight", "lm_head.weight"], normal(9, 42, 24)))
    with pytest.raises(lorabake.LorabakeError, match="42"):
        merge(base, adapter)


def test_a_bare_file_cannot_be_untied(tmp_path):
    base = checkpoint(tmp_path, {"model.embed_tokens.weight": (40, 24), "model.norm.weight": (24,)})
    adapter, _ = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    assert_refused(base, adapter, "unsupported", "model's folder")


@pytest.mark.parametrize(
    ("key", "family"),
    [
        (f"base_model.model.model.{LAYER}.lora_A.weight", "language model"),
        (f"base_lm.{LAYER}.lora_A", "VoxCPM"),
        ("x.lora_A.weight", None),
    ],
)
def test_adapter_family(key, family):
    assert _core.adapter_family({key: (4, 24)}) == family


def test_halves_that_transformers_cuts_on_loading(tmp_path):
    """GTE stores up before gate."""
    name = "new.encoder.layer.0.mlp.up_gate_proj.weight"
    base = checkpoint(tmp_path, {name: (32, 24)}, model_type="gte")
    adapter, (gate, up) = peft_adapter(tmp_path, {f"gte.layers.0.mlp.{part}_proj": (16, 24) for part in ("gate", "up")})
    assert_changes(base, merge(base, adapter), {name: np.concatenate([up, gate])})


@pytest.mark.parametrize("heads", [2, None])
def test_rows_that_transformers_reorders_on_loading_need_the_tower_s_heads(tmp_path, heads):
    name = "vision_tower.encoder.blocks.0.wqkv.weight"
    tower = {"model_type": "kimi_k25_vision", "num_attention_heads": heads}
    base = checkpoint(tmp_path, {name: (48, 24)}, model_type="kimi_k25", num_attention_heads=4, vision_config=tower)
    adapter, (keys,) = peft_adapter(tmp_path, {"model.vision_tower.layers.0.attn.k_proj": (16, 24)})
    if heads:
        assert_changes(base, merge(base, adapter), {name: np.concatenate([0 * keys, rope(keys, heads), 0 * keys])})
    else:
        assert_refused(base, adapter, "unsupported", "does not give num_attention_heads")


def test_a_model_type_has_one_architecture():
    entries = {id(entry): entry for _, entry in architectures.ENTRIES}
    listed = [name for entry in entries.values() for name in entry.model_types]
    assert sorted(listed) == sorted(set(listed))


def test_a_null_model_type_is_no_model_type(tmp_path):
    base = hf_folder(tmp_path / "base")
    (base / "config.json").write_text('{"architectures": ["Novel"], "model_type": null}')
    assert lorabake.apply_lora(base, up_adapter(tmp_path / "style")[0], tmp_path / "out").family == "unknown"
