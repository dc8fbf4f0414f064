"""llama.cpp, running with a converted adapter, against its own converter's and against PEFT."""

import re
import subprocess

import gguf
import numpy as np
import peft
import pytest
import torch
from support import converter, llama_cpp, tiny_transformers
from support.command import SAMPLE_MODEL, succeed
from support.files import read_tensors, write_gguf

TEXT = "Pack-my-box-with-five-dozen-liquor-jugs." * 2
CONTEXT, CHUNKS = 32, 2
VOCABULARY, BOS, FIRST_BYTE = 259, 1, 3  # the sample's tokenizer, which spells out bytes
DECODER = tiny_transformers.DECODER | {"vocab_size": VOCABULARY, "head_dim": 8}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def prepare(folder, class_name, fields, *converter_flags, **lora_fields):
    """Writes `base`, `base.gguf` and `adapter`, and returns the PEFT model."""
    model = tiny_transformers.build(class_name, **fields)
    with torch.no_grad():  # norms near 1, or the logits would hardly depend on the layers
        for name, parameter in model.named_parameters():
            parameter += bool(re.search(r"(norm|ln_.)\.weight", name))
    base = tiny_transformers.save(model, folder / "base", n_ctx=64)
    add_tokenizer(converter.convert_model(base, folder / "bare.gguf", *converter_flags), folder / "base.gguf")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **lora_fields))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.15)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return adapted.eval()


def add_tokenizer(source, target):
    own, sample = (
        {key: one.contents() for key, one in gguf.GGUFReader(path).fields.items()} for path in (source, SAMPLE_MODEL)
    )
    architecture = own["general.architecture"]
    metadata = {key: value for key, value in own.items() if key.startswith(f"{architecture}.")}
    metadata |= {key: value for key, value in sample.items() if key.startswith("tokenizer.")}
    tensors = {name: stored.values.astype(np.float32) for name, stored in read_tensors(source).items()}
    write_gguf(target, tensors, architecture, metadata | {"tokenizer.ggml.add_space_prefix": False})


def loss_in_llama_cpp(folder, adapter):
    (folder / "text.txt").write_text(TEXT)
    flags = f"-m base.gguf --lora {adapter} -f text.txt -c {CONTEXT} -b {CONTEXT} --chunks {CHUNKS} -t 1 -fa off -ctk f32 -ctv f32"
    command = [llama_cpp.program("llama-perplexity"), *flags.split()]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr
    return np.log(float(re.search(r"PPL = ([\d.]+)", process.stdout + process.stderr)[1]))


@torch.no_grad()
def loss_in_pytorch(model):
    """llama-perplexity starts each chunk with BOS, and scores the predictions that its second half makes."""
    tokens = torch.tensor([BOS, *(FIRST_BYTE + byte for byte in TEXT.encode())])[: CONTEXT * CHUNKS].view(
        CHUNKS, CONTEXT
    )
    tokens[:, 0] = BOS
    logits = model(tokens).logits[:, CONTEXT // 2 : -1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, CONTEXT // 2 + 1 :].flatten()).item()


def convert(folder):
    succeed("convert", "-m", folder / "base.gguf", "--lora", folder / "adapter", "-o", folder / "ours.gguf")
    return "ours.gguf"


def test_llama_cpp_cannot_tell_ours_from_its_own_converters(tmp_path):
    prepare(tmp_path, "LlamaForCausalLM", DECODER, target_modules=[*LINEAR, "embed_tokens", "lm_head"])
    converter.convert_adapter(tmp_path / "adapter", tmp_path / "base", tmp_path / "theirs.gguf")
    ours, theirs = (read_tensors(tmp_path / name) for name in (convert(tmp_path), "theirs.gguf"))
    assert {name: one.values.shape for name, one in ours.items()} == {n: one.values.shape for n, one in theirs.items()}
    assert loss_in_llama_cpp(tmp_path, "ours.gguf") == pytest.approx(
        loss_in_llama_cpp(tmp_path, "theirs.gguf"), abs=1e-5
    )


@pytest.mark.parametrize(
    ("class_name", "fields", "converter_flags", "lora_fields"),
    [
        (
            "LlamaForCausalLM",
            DECODER,
            [],
            {"target_modules": LINEAR, "use_rslora": True, "rank_pattern": {"k_proj": 6}},
        ),
        ("LlamaForCausalLM", DECODER, ["--fuse-qkv"], {"target_modules": ["k_proj", "v_proj"]}),
        ("GPT2LMHeadModel", GPT2, [], {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
        (
            "Qwen3MoeForCausalLM",
            DECODER | EXPERTS,
            [],
            {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
    ids=["rank-stabilised", "fused qkv", "GPT-2", "experts"],
)
def test_llama_cpp_with_ours_has_pefts_loss(class_name, fields, converter_flags, lora_fields, tmp_path):
    model = prepare(tmp_path, class_name, fields, *converter_flags, **lora_fields)
    expected = loss_in_pytorch(model)
    with model.disable_adapter():
        assert abs(loss_in_pytorch(model) - expected) > 2e-3
    assert loss_in_llama_cpp(tmp_path, convert(tmp_path)) == pytest.approx(expected, abs=1e-4)
