"""What PEFT saves, converted to one safetensors file, merges to the same bytes."""

import peft
import pytest
import torch

from support import tiny_transformers
from support.command import run, succeed
from support.files import read_tensors

LLAMA = ("LlamaForCausalLM", tiny_transformers.DECODER)
TIED = ("LlamaForCausalLM", tiny_transformers.DECODER | {"tie_word_embeddings": True})
MIXTURE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
EXPERTS = ("Qwen3MoeForCausalLM", tiny_transformers.DECODER | MIXTURE)
GPT2 = ("GPT2LMHeadModel", {"vocab_size": 72, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 16})
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
LORA = {"r": 3, "lora_alpha": 5}

# The model, the config, and whether the conversion needs the model.
CASES = {
    "DoRA": (LLAMA, peft.LoraConfig(**LORA, **TARGETS, use_dora=True, use_rslora=True), False),
    "LoHa": (LLAMA, peft.LoHaConfig(r=3, alpha=5, **TARGETS), False),
    "LoKr": (LLAMA, peft.LoKrConfig(r=2, alpha=5, **TARGETS), False),
    "whole LoKr": (LLAMA, peft.LoKrConfig(r=30, alpha=7, **TARGETS), False),
    "OFT": (LLAMA, peft.OFTConfig(oft_block_size=8, **TARGETS), False),
    "IA3": (LLAMA, peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]), False),
    "saved head": (LLAMA, peft.LoraConfig(**LORA, **TARGETS, modules_to_save=["lm_head", "norm"]), True),
    "tokens": (LLAMA, peft.LoraConfig(**LORA, **TARGETS, trainable_token_indices=[9, 4]), True),
    "one side of a tie": (TIED, peft.LoraConfig(**LORA, target_modules=["embed_tokens"]), True),
    "experts": (EXPERTS, peft.LoraConfig(**LORA, target_modules=[], target_parameters=["experts.down_proj"]), True),
    "GPT-2": (GPT2, peft.LoraConfig(**LORA, target_modules=["c_attn"], modules_to_save=["c_fc"], bias="all"), True),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save(folder, model, config, **options):
    built = tiny_transformers.build(model[0], **model[1]).to(torch.bfloat16)
    built.save_pretrained(folder / "base")
    adapted = peft.get_peft_model(built, config, autocast_adapter_dtype=False)  # a cast would undo a tie
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder / "adapter", **options)


def merged(folder, adapter):
    output = folder / f"merged-{adapter}-folder"
    succeed("-m", folder / "base", "--lora", folder / adapter, "-o", output, "--rounding", "stochastic")
    return {name: stored.data for name, stored in read_tensors(output / "model.safetensors").items()}


@pytest.mark.parametrize("case", CASES)
def test_the_same_bytes(case, tmp_path):
    model, config, needs_model = CASES[case]
    save(tmp_path, model, config, safe_serialization=case != "DoRA")
    command = ["convert", "--lora", tmp_path / "adapter", "-o", tmp_path / "one.safetensors"]
    assert run(*command).status == (2 if needs_model else 0)
    if needs_model:
        succeed(*command, "-m", tmp_path / "base")
    assert merged(tmp_path, "one.safetensors") == merged(tmp_path, "adapter")


def test_one_change_to_both_sides_of_a_tie_cannot_leave_its_config(tmp_path):
    save(tmp_path, TIED, peft.LoraConfig(**LORA, target_modules=["embed_tokens"], ensure_weight_tying=True))
    outcome = run("convert", "-m", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "a.safetensors")
    assert (outcome.status, "tied" in outcome.err) == (1, True)
