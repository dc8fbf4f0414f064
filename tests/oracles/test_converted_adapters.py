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
ONE_CODE = 16 / 2**16  # llama.cpp saves log probabilities over a range of up to 16, in 16 bits
GELU_ERROR = 2**-9  # it looks GELU up in a table of F16 values, by an F16 index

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
    adapted.save_pretrained(folder / "adapter")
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


def predictions_of_llama_cpp(folder, adapter):
    """The log probabilities behind its perplexity, from a file: on a busy machine it exits before its log is out."""
    (folder / "text.txt").write_text(TEXT)
    flags = f"-m base.gguf --lora {adapter} -f text.txt -c {CONTEXT} -b {CONTEXT} --chunks {CHUNKS}"
    flags += " -t 1 -fa off -ctk f32 -ctv f32 --save-all-logits logits"
    command = [llama_cpp.program("llama-perplexity"), *flags.split()]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr
    # After a header of 20 bytes and the tokens, each position has 16-bit codes, padded to an even number.
    position = np.dtype([("step", "<f4"), ("least", "<f4"), ("codes", "<u2", VOCABULARY + VOCABULARY % 2)])
    rows = np.fromfile(folder / "logits", position, offset=20 + 4 * CONTEXT * CHUNKS)
    return rows["least"][:, None] + rows["step"][:, None] * rows["codes"][:, :VOCABULARY]


@torch.no_grad()
def predictions_of_pytorch(model):
    """llama-perplexity starts each chunk with BOS, and scores the predictions that its second half makes."""
    tokens = torch.tensor([BOS, *(FIRST_BYTE + byte for byte in TEXT.encode())])
    chunks = tokens[: CONTEXT * CHUNKS].view(CHUNKS, CONTEXT)
    chunks[:, 0] = BOS
    return model(chunks).logits[:, CONTEXT // 2 : -1].flatten(0, 1).log_softmax(-1).numpy()


def convert(folder):
    succeed("convert", "-m", folder / "base.gguf", "--lora", folder / "adapter", "-o", folder / "ours.gguf")
    return "ours.gguf"


def test_llama_cpp_cannot_tell_ours_from_its_own_converters(tmp_path):
    prepare(tmp_path, "LlamaForCausalLM", DECODER, target_modules=[*LINEAR, "embed_tokens", "lm_head"])
    converter.convert_adapter(tmp_path / "adapter", tmp_path / "base", tmp_path / "theirs.gguf")
    ours, theirs = (read_tensors(tmp_path / name) for name in (convert(tmp_path), "theirs.gguf"))
    assert {name: one.values.shape for name, one in ours.items()} == {n: one.values.shape for n, one in theirs.items()}
    predictions = [predictions_of_llama_cpp(tmp_path, name) for name in ("ours.gguf", "theirs.gguf")]
    np.testing.assert_allclose(*predictions, rtol=0, atol=ONE_CODE)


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
def test_llama_cpp_with_ours_predicts_as_peft_does(class_name, fields, converter_flags, lora_fields, tmp_path):
    model = prepare(tmp_path, class_name, fields, *converter_flags, **lora_fields)
    expected = predictions_of_pytorch(model)
    with model.disable_adapter():
        assert np.abs(predictions_of_pytorch(model) - expected).max() > 0.1
    tolerance = GELU_ERROR if fields is GPT2 else ONE_CODE
    np.testing.assert_allclose(predictions_of_llama_cpp(tmp_path, convert(tmp_path)), expected, rtol=0, atol=tolerance)
