"""Adapters in a trainer's names, on GGUF files with no more metadata than they need."""

import gguf
import numpy as np
import pytest
from lorabake_tables.language.architectures import ARCHITECTURES
from lorabake_tables.language.schema import entries
from lorabake_tables.names import as_tuple

import lorabake
from support.files import in_rows, lora_pair, normal, write_gguf, write_safetensors
from support.language_models import (
    assert_changes,
    assert_refused,
    checkpoint,
    gguf_model,
    merge,
    peft_adapter,
    rope,
    stored,
    weights,
)

HEADS = {"attention__head_count": 4, "attention__head_count_kv": 2}
ATTENTION = "model.layers.0.self_attn"
Q, K = "blk.0.attn_q.weight", "blk.0.attn_k.weight"


def gguf_adapter(folder, architecture, module, rows, columns):
    factors, change = lora_pair(module, rows, columns, suffixes=("weight.lora_a", "weight.lora_b"), deviation=0.2)
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    return write_gguf(folder / "adapter.gguf", factors, architecture, metadata), 1.5 * change


@pytest.mark.parametrize("architecture", ["nemotron_h", "nemotron_h_moe"])
@pytest.mark.parametrize("is_from_llama_cpp", [True, False])
def test_nemotron_is_permuted_by_llama_cpp_but_not_by_ollama(tmp_path, architecture, is_from_llama_cpp):
    shapes = {Q: (32, 24), K: (16, 24)}
    modules = {"model.layers.0.mixer.q_proj": (32, 24), "backbone.layers.0.mixer.k_proj": (16, 24)}
    adapter, (q, k) = peft_adapter(tmp_path, modules)
    assert_refused(gguf_model(tmp_path, shapes, architecture, **HEADS), adapter, "unsupported", "that of neither")

    marker = {"rope__scaling__finetuned": False} if is_from_llama_cpp else {}
    base = gguf_model(tmp_path, shapes, architecture, **HEADS, attention__layer_norm_epsilon=1e-5, **marker)
    expected = {Q: rope(q, 4), K: rope(k, 2)} if is_from_llama_cpp else {Q: q, K: k}
    assert_changes(base, merge(base, adapter), expected)


def test_a_model_that_conversion_rescales_is_sent_to_its_folder(tmp_path):
    adapter, (change,) = peft_adapter(tmp_path, {f"{ATTENTION}.q_proj": (32, 24)})
    base = gguf_model(tmp_path, {Q: (32, 24)}, "falcon-h1", **HEADS)
    assert_refused(
        base, adapter, "wrong_model", r"does not record\. Merge into the model's safetensors folder and conv"
    )
    name_map = {"version": 1, "substring": {"blk.0.attn_q": f"{ATTENTION}.q_proj"}}
    assert_refused(base, adapter, "unsupported", "does not record", name_map=name_map)

    folder = checkpoint(tmp_path, {f"{ATTENTION}.q_proj.weight": (32, 24)}, model_type="falcon_h1")
    assert_changes(folder, merge(folder, adapter), {f"{ATTENTION}.q_proj.weight": change})


@pytest.mark.parametrize(
    ("architecture", "tensor", "module", "words"),
    [
        ("muse-spark", "blk.0.ffn_gate_inp.weight", "model.layers.0.mlp.gate", "scales it"),
        ("bailingmoe", "output.weight", "lm_head", "scales it"),
        ("jais", "output.weight", "lm_head", "scales it"),
        ("mimo2", "blk.0.attn_qkv.weight", f"{ATTENTION}.qkv_proj", "interleave q, k and v"),
    ],
)
def test_a_layer_that_conversion_changes_unrecorded_is_refused(tmp_path, architecture, tensor, module, words):
    base = gguf_model(tmp_path, {tensor: (48, 24)}, architecture, **HEADS)
    assert_refused(base, peft_adapter(tmp_path, {module: (48, 24)})[0], "unsupported", words)


@pytest.mark.parametrize("architecture", ["llama", "minicpm", "deepseek", "granite"])
def test_queries_and_keys_are_permuted(tmp_path, architecture):
    base = gguf_model(tmp_path, {Q: (32, 24), K: (16, 24)}, architecture, **HEADS)
    adapter, (q, k) = peft_adapter(tmp_path, {f"{ATTENTION}.q_proj": (32, 24), f"{ATTENTION}.k_proj": (16, 24)})
    assert_changes(base, merge(base, adapter), {Q: rope(q, 4), K: rope(k, 2)})


@pytest.mark.parametrize("root", ["model.language_model.", "language_model.model.", "model.text_model.", ""])
def test_the_trunk_may_lie_under_any_root(tmp_path, root):
    base = gguf_model(tmp_path, {K: (16, 24)}, "qwen2")
    adapter, (change,) = peft_adapter(tmp_path, {f"{root}layers.0.self_attn.k_proj": (16, 24)})
    assert_changes(base, merge(base, adapter), {K: change})


def test_mistrals_own_names_are_in_gguf_order(tmp_path):
    base = gguf_model(tmp_path, {Q: (32, 24)}, **HEADS)
    adapter, (change,) = peft_adapter(tmp_path, {"layers.0.attention.wq": (32, 24)})
    assert_changes(base, merge(base, adapter), {Q: change})


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({}, "does not give llama.attention.head_count"),
        ({"attention__head_count": 5}, "32 is not a multiple of 10"),
        ({"attention__head_count": [4, 2]}, "not one positive whole number"),
        ({"attention__head_count": "4"}, "not one positive whole number"),
    ],
)
def test_a_permutation_is_never_guessed(tmp_path, metadata, words):
    base = gguf_model(tmp_path, {Q: (32, 24)}, **metadata)
    adapter, _ = peft_adapter(tmp_path, {f"{ATTENTION}.q_proj": (32, 24)})
    assert_refused(base, adapter, "unsupported", words)


def test_phi3_stays_fused(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.attn_qkv.weight": (96, 64), "blk.0.ffn_up.weight": (80, 64)}, "phi3")
    adapter, (qkv, up) = peft_adapter(
        tmp_path, {f"{ATTENTION}.qkv_proj": (96, 64), "model.layers.0.mlp.up_proj": (40, 64)}
    )
    assert_changes(
        base, merge(base, adapter), {"blk.0.attn_qkv.weight": qkv, "blk.0.ffn_up.weight": in_rows(up, 40, 80)}
    )


def test_qwen35_tiles_the_value_heads(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.ssm_out.weight": (24, 32)}, "qwen35", ssm__group_count=2, ssm__time_step_rank=4)
    adapter, (change,) = peft_adapter(tmp_path, {"model.layers.0.linear_attn.out_proj": (24, 32)})
    tiled = change.reshape(24, 4, 8)[:, [0, 2, 1, 3]].reshape(24, 32)
    assert_changes(base, merge(base, adapter), {"blk.0.ssm_out.weight": tiled})


def test_a_saved_gemma_norm_gets_its_offset(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.post_attention_norm.weight": (24,)}, "gemma2")
    norm = normal(7, 24)
    adapter, _ = peft_adapter(tmp_path, {}, {"model.layers.0.post_attention_layernorm.weight": norm})
    np.testing.assert_allclose(stored(merge(base, adapter))["blk.0.post_attention_norm.weight"], norm + 1, atol=2e-7)


def test_a_saved_conv1d_weight_is_transposed_as_the_converter_does(tmp_path):
    base, saved = gguf_model(tmp_path, {"blk.0.ffn_up.weight": (40, 24)}, "gpt2"), normal(7, 24, 40)
    adapter, _ = peft_adapter(tmp_path, {}, {"transformer.h.0.mlp.c_fc.weight": saved})
    np.testing.assert_allclose(stored(merge(base, adapter))["blk.0.ffn_up.weight"], saved.T, rtol=0, atol=1e-7)


def test_a_transform_that_is_not_linear_is_refused(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.ssm_a": (4,)}, "qwen35")
    adapter, _ = peft_adapter(tmp_path, {}, {"model.layers.0.linear_attn.A_log": normal(7, 4)})
    assert_refused(base, adapter, "unsupported", r"-exp\(A_log\)")


def test_gemma3_drops_the_change_to_its_padding_rows(tmp_path):
    base = gguf_model(tmp_path, {"token_embd.weight": (262144, 2), "output.weight": (262144, 2)}, "gemma3")
    adapter, (change,) = peft_adapter(tmp_path, {"lm_head": (262208, 2)})
    assert_changes(base, merge(base, adapter), {"output.weight": change[:262144]})


def test_gpt_oss_parts_the_biases_of_its_experts(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.ffn_gate_exps.bias": (3, 10), "blk.0.ffn_up_exps.bias": (3, 10)}, "gpt-oss")
    bias = normal(7, 3, 20)
    adapter, _ = peft_adapter(tmp_path, {}, {"model.layers.0.mlp.experts.gate_up_proj_bias": bias})
    merged = stored(merge(base, adapter))
    np.testing.assert_allclose(merged["blk.0.ffn_gate_exps.bias"], bias[:, ::2], atol=1e-8)
    np.testing.assert_allclose(merged["blk.0.ffn_up_exps.bias"], bias[:, 1::2], atol=1e-8)


def test_a_layer_of_one_output_may_be_stored_as_a_vector(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.ffn_gate_inp_shexp.weight": (24,)}, "qwen2moe")
    adapter, (change,) = peft_adapter(tmp_path, {"model.layers.0.mlp.shared_expert_gate": (1, 24)})
    assert_changes(base, merge(base, adapter), {"blk.0.ffn_gate_inp_shexp.weight": change[0]})


def test_an_older_qwen3_next_file_keeps_qkvz_whole(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.ssm_in.weight": (40, 12)}, "qwen3next")
    adapter, (change,) = peft_adapter(tmp_path, {"model.layers.0.linear_attn.in_proj_qkvz": (40, 12)})
    assert_changes(base, merge(base, adapter), {"blk.0.ssm_in.weight": change})


def test_an_older_deepseek_file_keeps_kv_b_whole(tmp_path):
    base = gguf_model(tmp_path, {"blk.0.attn_kv_b.weight": (40, 12)}, "deepseek2")
    adapter, (change,) = peft_adapter(tmp_path, {f"{ATTENTION}.kv_b_proj": (40, 12)})
    assert_changes(base, merge(base, adapter), {"blk.0.attn_kv_b.weight": change})


@pytest.mark.parametrize("name", ["ffn_up_exps", "ffn_gate_up_exps"])
@pytest.mark.parametrize("module", ["block_sparse_moe.experts.1.w3", "mlp.experts.1.up_proj"])
def test_one_expert_of_a_stack(tmp_path, name, module):
    rows = 20 if name == "ffn_up_exps" else 40
    base = gguf_model(tmp_path, {f"blk.0.{name}.weight": (3, rows, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {f"model.layers.0.{module}": (20, 24)})
    expected = in_rows(change, 2 * rows - 20, 3 * rows).reshape(3, rows, 24)
    assert_changes(base, merge(base, adapter), {f"blk.0.{name}.weight": expected})


def test_an_unknown_architecture_refuses_a_trainers_names(tmp_path):
    base = gguf_model(tmp_path, {Q: (32, 24)}, "novel", block_count=1, **HEADS)
    adapter, _ = peft_adapter(tmp_path, {f"{ATTENTION}.q_proj": (32, 24)})
    with pytest.raises(lorabake.LorabakeError, match=r"architecture 'novel'.*name_map="):
        merge(base, adapter)


@pytest.mark.parametrize("architecture", ["llama", "novel"])
def test_a_gguf_adapter_is_not_converted_again(tmp_path, architecture):
    base = gguf_model(tmp_path, {Q: (32, 24)}, architecture, **HEADS)
    adapter, change = gguf_adapter(tmp_path, architecture, "blk.0.attn_q", 32, 24)
    assert_changes(base, merge(base, adapter), {Q: change})


@pytest.mark.parametrize("architecture", ["llama", "novel"])
def test_a_gguf_adapter_finds_its_rows_of_a_fused_file(tmp_path, architecture):
    base = gguf_model(tmp_path, {"blk.0.attn_qkv.weight": (64, 24), "blk.0.attn_output.weight": (24, 32)}, architecture)
    adapter, change = gguf_adapter(tmp_path, architecture, "blk.0.attn_k", 16, 24)
    assert_changes(base, merge(base, adapter), {"blk.0.attn_qkv.weight": in_rows(change, 32, 64)})


def test_a_change_to_a_tied_head_unties_it(tmp_path):
    base = gguf_model(tmp_path, {"token_embd.weight": (40, 24)})
    adapter, (change,) = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    embedding, merged = stored(base)["token_embd.weight"], stored(merge(base, adapter))
    np.testing.assert_array_equal(merged["token_embd.weight"], embedding)
    np.testing.assert_allclose(merged["output.weight"], embedding + change, atol=1e-6)


@pytest.mark.parametrize("architecture", ["gemma", "gemma2", "command-r"])
def test_some_architectures_cannot_be_untied(tmp_path, architecture):
    base = gguf_model(tmp_path, {"token_embd.weight": (40, 24)}, architecture)
    adapter, _ = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    assert_refused(base, adapter, "unsupported", "always uses the embedding")


def test_a_reshaped_tensor_has_its_recorded_shape(tmp_path):
    base = write_gguf(
        tmp_path / "base.gguf", weights({"x.weight": (3, 256)}), "novel", {"comfy.gguf.orig_shape.x.weight": [32, 24]}
    )
    factors, change = lora_pair("x", 32, 24)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", factors)
    assert_changes(base, merge(base, adapter), {"x.weight": change.reshape(3, 256)})


def test_a_recorded_shape_must_fit(tmp_path):
    base = write_gguf(
        tmp_path / "base.gguf", weights({"x.weight": (3, 256)}), "novel", {"comfy.gguf.orig_shape.x.weight": [32, 25]}
    )
    adapter, _ = peft_adapter(tmp_path, {"x": (32, 25)})
    assert_refused(base, adapter, "invalid_file", "orig_shape")


# For these two, the converter's class has most of the names.
@pytest.mark.parametrize(
    "name", sorted((ARCHITECTURES.keys() - {"refact", "rwkv7"}) & {*gguf.MODEL_ARCH_NAMES.values()})
)
def test_linear_layers_agree_with_the_gguf_package(name):
    theirs = gguf.get_tensor_name_map({text: key for key, text in gguf.MODEL_ARCH_NAMES.items()}[name], 1)
    compared = 0
    for table in (ARCHITECTURES[name].table, ARCHITECTURES[name].other_names or {}):
        for (key, *more), rule in entries(table):
            for module in (name.replace("#", "0") for name in as_tuple(rule.names)):
                found = theirs.get_name(module) or theirs.get_name(
                    module.removeprefix("transformer.").removeprefix("model.")
                )
                if found and "norm" not in key and not more and "shared_mlp" not in module and key[:3] != "cls":
                    assert found == key.replace("#", "0").removesuffix(".weight"), module
                    compared += 1
    assert compared >= 5


@pytest.mark.parametrize(
    ("name", "shape", "module", "words"),
    [
        (Q, (2**17 + 2, 1), f"{ATTENTION}.q_proj", "131,074 rows are reordered"),
        ("blk.0.ffn_up_exps.weight", (2**14 + 1, 1, 1), "model.layers.0.mlp.experts.0.up_proj", "16,385 experts"),
    ],
)
def test_a_shape_cannot_make_the_layout_huge(tmp_path, name, shape, module, words):
    base = gguf_model(tmp_path, {name: shape}, attention__head_count=1)
    assert_refused(base, peft_adapter(tmp_path, {module: (2, 1)})[0], "unsupported", words)


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen35"])
def test_qwen3_next_as_ollama_imports_it(tmp_path, architecture):
    """Two key heads of 4 rows, each with three value heads of 2. Ollama only regroups `in_proj_qkvz`."""
    shapes = {"attn_qkv": (28, 10), "attn_gate": (12, 10), "ssm_ba": (12, 10), "ssm_out": (10, 12)}
    sizes = {"ssm__group_count": 2, "ssm__time_step_rank": 6, "ssm__state_size": 4}
    base = gguf_model(
        tmp_path, {f"blk.0.{name}.weight": shape for name, shape in shapes.items()}, architecture, **sizes
    )
    modules = {"in_proj_qkvz": (40, 10), "in_proj_ba": (12, 10), "out_proj": (10, 12)}
    adapter, (qkvz, ba, out) = peft_adapter(
        tmp_path, {f"model.layers.0.linear_attn.{name}": shape for name, shape in modules.items()}
    )
    q, k, v, z = (part.reshape(-1, 10) for part in np.split(qkvz.reshape(2, 20, 10), [4, 8, 14], axis=1))
    changes = {"attn_qkv": np.vstack([q, k, v]), "attn_gate": z, "ssm_ba": ba, "ssm_out": out}
    merged = merge(base, adapter)
    assert_changes(base, merged, {f"blk.0.{name}.weight": change for name, change in changes.items()})
    assert lorabake.verify(base, adapter, merged).ok


@pytest.mark.parametrize("root", ["", "bert."])
def test_the_pooler_that_conversion_drops_is_a_warning(tmp_path, root):
    base = gguf_model(tmp_path, {"blk.0.ffn_up.weight": (40, 24)}, "bert")
    modules = {f"{root}encoder.layer.0.intermediate.dense": (40, 24), f"{root}pooler.dense": (24, 24)}
    adapter, (change, _) = peft_adapter(tmp_path, modules)
    report = lorabake.apply_lora(base, adapter, tmp_path / "out.gguf")
    assert_changes(base, tmp_path / "out.gguf", {"blk.0.ffn_up.weight": change})
    assert any("2 keys for BERT's pooler" in warning and "drops" in warning for warning in report.warnings)


def test_codeshell_s_head_is_not_changed_where_it_is_the_embedding_too(tmp_path):
    adapter, (change,) = peft_adapter(tmp_path, {"lm_head": (40, 24)})
    assert_refused(gguf_model(tmp_path, {"output.weight": (40, 24)}, "codeshell"), adapter, "unsupported", "as both")
    base = gguf_model(tmp_path, {"output.weight": (40, 24), "token_embd.weight": (40, 24)}, "codeshell")
    assert_changes(base, merge(base, adapter), {"output.weight": change})


def gemma4(folder, shapes, scales):
    tensors = weights({f"blk.0.{name}.weight": shape for name, shape in shapes.items()})
    tensors |= {f"blk.0.{name}.scale": np.float32(values) for name, values in scales.items()}
    return write_gguf(folder / "base.gguf", tensors, "gemma4")


def test_only_two_of_gemma_4_s_scales_belong_to_its_router(tmp_path):
    shapes = {"attn_q": (32, 24), "ffn_gate_inp": (2, 24), "ffn_down_exps": (2, 24, 8)}
    base = gemma4(tmp_path, shapes, {"attn_q": [0.25], "ffn_gate_inp": [0.5] * 24, "ffn_down_exps": [0.5, 2]})
    modules = {"self_attn.q_proj": (32, 24), "router.proj": (2, 24), "experts.1.down_proj": (24, 8)}
    adapter, (q, router, down) = peft_adapter(tmp_path, {f"model.layers.0.{k}": v for k, v in modules.items()})
    changes = {"attn_q": 4 * q, "ffn_gate_inp": router, "ffn_down_exps": np.stack([0 * down, down])}
    assert_changes(base, merge(base, adapter), {f"blk.0.{name}.weight": change for name, change in changes.items()})


def test_gemma_4_s_experts_are_refused_where_their_scale_holds_the_router_s_too(tmp_path):
    shapes = {"ffn_up_exps": (2, 8, 32), "ffn_down_exps": (2, 32, 8)}
    base = gemma4(tmp_path, shapes, {"ffn_up_exps": [0.5, 0.25], "ffn_down_exps": [0.01, 0.02]})
    adapter, _ = peft_adapter(tmp_path, {"model.layers.0.experts.1.down_proj": (32, 8)})
    assert_refused(base, adapter, "unsupported", "router's factors")
    adapter, (up,) = peft_adapter(tmp_path, {"model.layers.0.experts.1.up_proj": (8, 32)})
    assert_changes(base, merge(base, adapter), {"blk.0.ffn_up_exps.weight": np.stack([0 * up, 4 * up])})
