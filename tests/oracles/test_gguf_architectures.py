"""Merging in PEFT and converting with llama.cpp equals converting and then merging with us."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import lorabake
from lorabake._families.language.architectures import ARCHITECTURES
from support import tiny_transformers as tiny
from support.converter import convert_adapter, convert_model
from support.files import read_tensors, write_safetensors


class Case(NamedTuple):
    architecture: str
    model_class: str
    config: dict
    skip: tuple = ()  # modules that the converter drops, or that cannot be adapted while they are tied
    flags: tuple = ()
    saved_config: dict | None = None  # fields of published configs that transformers does not write
    bias: str = "all"


def without(fields, *names):
    return {key: value for key, value in fields.items() if key not in names}


DECODER = tiny.DECODER
BIASED = DECODER | {"attention_bias": True}
SQUARE = without(DECODER, "head_dim")
CLASSIC = without(SQUARE, "num_key_value_heads")
TIED = DECODER | {"tie_word_embeddings": True}
VOCABULARY = ("embed_tokens", "lm_head")
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 28}
LINEAR_ATTENTION = DECODER | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 8,
}
LATENT_ATTENTION = SQUARE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 10,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 14,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "first_k_dense_replace": 1,
}
MAMBA_LAYERS = {"layer_types": ["mamba", "attention"]}
MAMBA = SQUARE | {
    **MAMBA_LAYERS,
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_head": 8,
    "mamba_d_state": 6,
    "shared_intermediate_size": 28,
}
PER_LAYER = DECODER | {
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 72,
    "hidden_size_per_layer_input": 6,
    "num_kv_shared_layers": 0,
}
GPT2 = {"vocab_size": 72, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 24, "tie_word_embeddings": False}
T5 = {"vocab_size": 72, "d_model": 32, "d_kv": 12, "d_ff": 56, "num_layers": 2, "num_heads": 4}
T5_VOCABULARY = ("shared", *VOCABULARY)
LLAMA4 = DECODER | EXPERTS | {"intermediate_size_mlp": 44, "interleave_moe_layer_step": 2}
NO_MTP = ("--no-mtp",)

CASES = {
    "llama": Case("llama", "LlamaForCausalLM", BIASED | {"mlp_bias": True}),
    "llama, fused qkv": Case("llama", "LlamaForCausalLM", BIASED, flags=("--fuse-qkv",)),
    "mistral": Case("llama", "MistralForCausalLM", DECODER),
    "mixtral": Case("llama", "MixtralForCausalLM", DECODER | EXPERTS),
    "mistral3": Case("mistral3", "Ministral3ForCausalLM", DECODER),
    "arcee": Case("arcee", "ArceeForCausalLM", BIASED),
    "smollm3": Case("smollm3", "SmolLM3ForCausalLM", SQUARE),
    "olmo": Case("olmo", "OlmoForCausalLM", SQUARE),
    "olmo2": Case("olmo2", "Olmo2ForCausalLM", SQUARE),
    "olmoe": Case("olmoe", "OlmoeForCausalLM", SQUARE | without(QWEN_EXPERTS, "moe_intermediate_size")),
    "granite": Case("granite", "GraniteForCausalLM", SQUARE | {"attention_bias": True}),
    "granitemoe": Case(
        "granitemoe", "GraniteMoeSharedForCausalLM", SQUARE | EXPERTS | {"shared_intermediate_size": 28}
    ),
    "granitehybrid": Case("granitehybrid", "GraniteMoeHybridForCausalLM", MAMBA | EXPERTS, saved_config=MAMBA_LAYERS),
    "granitehybrid, dense": Case(
        "granitehybrid", "GraniteMoeHybridForCausalLM", MAMBA | {"num_local_experts": 0}, saved_config=MAMBA_LAYERS
    ),
    "deepseek2": Case("deepseek2", "DeepseekV3ForCausalLM", LATENT_ATTENTION),
    "qwen2": Case("qwen2", "Qwen2ForCausalLM", DECODER),
    "qwen3": Case("qwen3", "Qwen3ForCausalLM", DECODER),
    "qwen2moe": Case("qwen2moe", "Qwen2MoeForCausalLM", DECODER | SHARED_EXPERT),
    "qwen3moe": Case("qwen3moe", "Qwen3MoeForCausalLM", DECODER | QWEN_EXPERTS),
    "qwen35moe, fused experts": Case(
        "qwen35moe", "Qwen3_5MoeForCausalLM", LINEAR_ATTENTION | SHARED_EXPERT, flags=(*NO_MTP, "--fuse-gate-up-exps")
    ),
    "qwen3next": Case("qwen3next", "Qwen3NextForCausalLM", LINEAR_ATTENTION | SHARED_EXPERT, flags=NO_MTP),
    "qwen35": Case("qwen35", "Qwen3_5ForCausalLM", LINEAR_ATTENTION, flags=NO_MTP),
    "qwen35, fused qkv": Case("qwen35", "Qwen3_5ForCausalLM", LINEAR_ATTENTION, flags=(*NO_MTP, "--fuse-qkv")),
    "qwen35moe": Case("qwen35moe", "Qwen3_5MoeForCausalLM", LINEAR_ATTENTION | SHARED_EXPERT, flags=NO_MTP),
    "gemma": Case("gemma", "GemmaForCausalLM", TIED, VOCABULARY),
    "gemma2": Case("gemma2", "Gemma2ForCausalLM", TIED, VOCABULARY),
    "gemma3": Case("gemma3", "Gemma3ForCausalLM", DECODER),
    "gemma3n": Case(
        "gemma3n", "Gemma3nForCausalLM", PER_LAYER | {"laurel_rank": 5, "activation_sparsity_pattern": [0.0] * 2}
    ),
    "gemma4": Case(
        "gemma4",
        "Gemma4ForCausalLM",
        PER_LAYER
        | {
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
            "global_head_dim": 16,
        },
    ),
    "phi2": Case("phi2", "PhiForCausalLM", SQUARE),
    "phi3": Case("phi3", "Phi3ForCausalLM", SQUARE),
    "chatglm": Case("chatglm", "GlmForCausalLM", DECODER),
    "command-r": Case(
        "command-r", "CohereForCausalLM", SQUARE | {"tie_word_embeddings": True, "use_qk_norm": True}, VOCABULARY
    ),
    "jais2": Case("jais2", "Jais2ForCausalLM", DECODER),
    "seed_oss": Case("seed_oss", "SeedOssForCausalLM", DECODER),
    "starcoder": Case("starcoder", "GPTBigCodeForCausalLM", GPT2),
    "starcoder2": Case("starcoder2", "Starcoder2ForCausalLM", SQUARE),
    "gpt-oss": Case("gpt-oss", "GptOssForCausalLM", DECODER | EXPERTS | {"intermediate_size": 32}),
    "llama4": Case("llama4", "Llama4ForCausalLM", LLAMA4),
    "gpt2": Case("gpt2", "GPT2LMHeadModel", GPT2, saved_config={"n_ctx": 24}),
    "gptneox": Case("gptneox", "GPTNeoXForCausalLM", CLASSIC, saved_config={"rotary_pct": 0.25}),
    "bloom": Case("bloom", "BloomForCausalLM", without(GPT2, "n_embd", "n_positions") | {"hidden_size": 32}),
    "falcon": Case("falcon", "FalconForCausalLM", CLASSIC | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon, one key head": Case("falcon", "FalconForCausalLM", CLASSIC | {"num_kv_heads": 1}),
    "bert": Case("bert", "BertModel", CLASSIC, ("pooler",), bias="lora_only"),
    "t5": Case("t5", "T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}, T5_VOCABULARY),
    "t5, gated": Case(
        "t5",
        "T5ForConditionalGeneration",
        T5 | {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
        T5_VOCABULARY,
    ),
    "t5encoder": Case("t5encoder", "T5EncoderModel", T5, T5_VOCABULARY),
}

TOWER = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = TOWER | {"image_size": 16, "patch_size": 4}
QWEN_TEXT = DECODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 2}
QWEN25_TOWER = QWEN_TOWER | {"hidden_size": 24, "intermediate_size": 40, "out_hidden_size": 32}
QWEN3_TOWER = QWEN25_TOWER | {"deepstack_visual_indexes": [1, 2], "num_position_embeddings": 16}


def multimodal(architecture, model_class, text, vision, skip=(), **fields):
    config = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False, **fields}
    return Case(architecture, f"{model_class}ForConditionalGeneration", config, skip)


TOWER_CASES = {
    "gemma3": multimodal("gemma3", "Gemma3", DECODER, IMAGES | {"vision_use_head": False}, mm_tokens_per_image=4),
    "idefics3": multimodal(
        "llama", "Idefics3", DECODER | {"architectures": ["VLlama3ForCausalLM"]}, IMAGES, pad_token_id=0
    ),
    # The converter copies one row of the embedding into the mmproj file.
    "pixtral": multimodal(
        "mistral3",
        "Mistral3",
        DECODER | {"model_type": "ministral3"},
        IMAGES | {"num_hidden_layers": 3, "model_type": "pixtral", "hidden_act": "silu"},
        ("embed_tokens",),
    ),
    "gemma4": multimodal(
        "gemma4",
        "Gemma4",
        PER_LAYER | {"global_head_dim": 16, "tie_word_embeddings": True},
        TOWER | {"num_key_value_heads": 2, "head_dim": 12, "patch_size": 4, "position_embedding_size": 8},
        VOCABULARY,
        tie_word_embeddings=True,
    ),
    "llama4": multimodal(
        "llama4",
        "Llama4",
        LLAMA4,
        IMAGES
        | {"num_hidden_layers": 3, "vision_output_dim": 20, "projector_input_dim": 20, "projector_output_dim": 20},
    ),
    "qwen2vl": multimodal(
        "qwen2vl", "Qwen2VL", without(QWEN_TEXT, "head_dim"), QWEN_TOWER | {"embed_dim": 24, "hidden_size": 32}
    ),
    "qwen2.5vl": multimodal(
        "qwen2vl", "Qwen2_5_VL", without(QWEN_TEXT, "head_dim"), QWEN25_TOWER | {"fullatt_block_indexes": [2]}
    ),
    "qwen3vl": multimodal("qwen3vl", "Qwen3VL", QWEN_TEXT, QWEN3_TOWER),
    "qwen3vlmoe": multimodal("qwen3vlmoe", "Qwen3VLMoe", QWEN_TEXT | QWEN_EXPERTS, QWEN3_TOWER),
}


def train(case, folder, **options):
    """Saves the base, an adapter, and PEFT's merge of the two."""
    model = tiny.build(case.model_class, **case.config)
    tiny.save(model, folder / "base", **case.saved_config or {})
    adapted = tiny.adapt(model, case.skip, **{"bias": case.bias} | options)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tiny.save(adapted.merge_and_unload(), folder / "merged", **case.saved_config or {})


def convert_both(folder, suffix, *flags):
    return [convert_model(folder / name, folder / f"{name}{suffix}.gguf", *flags) for name in ("base", "merged")]


def assert_same_values(path, expected_path):
    actual, expected = read_tensors(path), read_tensors(expected_path)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name].values, tensor.values, rtol=0, atol=3e-7, err_msg=name)


def changes(base_path, merged_path):
    base, merged = read_tensors(base_path), read_tensors(merged_path)
    return {name: merged[name].values - base[name].values for name in base if merged[name].data != base[name].data}


@pytest.mark.parametrize("name", CASES)
def test_merging_commutes_with_conversion(name, tmp_path):
    case = CASES[name]
    train(case, tmp_path)
    base, expected = convert_both(tmp_path, "", *case.flags)
    changed = changes(base, expected)
    matrices = [key for key, tensor in read_tensors(base).items() if "blk." in key and tensor.values.ndim > 1]
    assert [
        key for key in matrices if key not in changed and not re.search(r"(ssm_a|ssm_d|conv1d\.weight|bias)$", key)
    ] == []

    lorabake.apply_lora(base, tmp_path / "adapter", tmp_path / "ours.gguf")

    assert_same_values(tmp_path / "ours.gguf", expected)


@pytest.mark.parametrize("name", ["llama, fused qkv", "qwen35", "qwen3next", "deepseek2", "gpt2"])
def test_dora_takes_its_norms_from_the_rows_before_conversion(name, tmp_path):
    train(CASES[name], tmp_path, pairs_only=True, use_dora=True, bias="none")
    base, expected = convert_both(tmp_path, "", *CASES[name].flags)

    lorabake.apply_lora(base, tmp_path / "adapter", tmp_path / "ours.gguf")

    assert_same_values(tmp_path / "ours.gguf", expected)


@pytest.mark.parametrize("name", TOWER_CASES)
def test_one_adapter_spans_the_model_and_its_mmproj(name, tmp_path):
    train(TOWER_CASES[name], tmp_path)
    base, expected = convert_both(tmp_path, "")
    base_tower, expected_tower = convert_both(tmp_path, "-mmproj", "--mmproj")
    assert any(key.startswith("v.blk.") for key in changes(base_tower, expected_tower))

    lorabake.apply_lora({"model": base, "mmproj": base_tower}, tmp_path / "adapter", tmp_path / "ours")

    assert_same_values(tmp_path / "ours" / base.name, expected)
    assert_same_values(tmp_path / "ours" / base_tower.name, expected_tower)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.architecture != "t5encoder"])
def test_gguf_names_lead_back_into_the_checkpoint(name, tmp_path):
    case = CASES[name]
    one_way = ("kv_b_proj", "conv1d", "_projections", *(("experts",) if name == "gpt-oss" else ()))
    train(case._replace(skip=case.skip + one_way), tmp_path, modules_to_save=None, bias="none")
    changed = changes(*convert_both(tmp_path, "", *case.flags))
    differences = {f"{key.removesuffix('.weight')}.diff": change.astype(np.float32) for key, change in changed.items()}
    adapter = write_safetensors(tmp_path / "differences.safetensors", differences)

    lorabake.apply_lora(tmp_path / "base", adapter, tmp_path / "ours")

    assert_same_values(tmp_path / "ours" / "model.safetensors", tmp_path / "merged" / "model.safetensors")


@pytest.mark.parametrize("name", ["llama", "qwen35", "phi3"])
def test_adapter_from_llama_cpp_merges_into_a_folder(name, tmp_path):
    train(CASES[name]._replace(saved_config={"mtp_num_hidden_layers": 1}), tmp_path, pairs_only=True, bias="none")
    adapter = convert_adapter(tmp_path / "adapter", tmp_path / "base", tmp_path / "adapter.gguf")

    lorabake.apply_lora(tmp_path / "base", adapter, tmp_path / "ours")

    assert_same_values(tmp_path / "ours" / "model.safetensors", tmp_path / "merged" / "model.safetensors")


def test_the_manual_marks_exactly_the_rows_checked_here():
    manual = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text(encoding="utf-8")
    table = manual.partition("## GGUF architectures")[2].partition("\n#")[0]
    names = re.findall(
        r"`([\w-]+)`(†?)", " ".join(row.split("|")[1] for row in table.splitlines() if row.startswith("| `"))
    )
    checked = {case.architecture for case in (*CASES.values(), *TOWER_CASES.values())}
    checked.add("minicpm")  # as VoxCPM2, in test_voxcpm_and_step_vl.py
    assert sorted(name for name, _ in names) == sorted(ARCHITECTURES)
    assert {name for name, mark in names if not mark} == checked
