"""Makes the sample: a two-layer Q4_0 llama with random weights, and a PEFT adapter for it.

The model loads in llama.cpp and talks nonsense. What is true to life is the size of the adapter's change: a few
hundredths of a quantization step, which rounding to the nearest code wipes out. Needs the `test` extra.

    python examples/make_sample.py [FOLDER]
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS = 2, 256, 512, 4, 2
KV_WIDTH = WIDTH // HEADS * KV_HEADS
RANK, ALPHA = 8, 16
WEIGHT_DEVIATION = 0.02  # which makes a Q4_0 step about 0.006
FACTOR_DEVIATION = 0.006  # which makes the change about 0.0002

# The name in PEFT, the name in GGUF, and the shape.
LINEAR_LAYERS = [
    ("self_attn.q_proj", "attn_q", (WIDTH, WIDTH)),
    ("self_attn.k_proj", "attn_k", (KV_WIDTH, WIDTH)),
    ("self_attn.v_proj", "attn_v", (KV_WIDTH, WIDTH)),
    ("self_attn.o_proj", "attn_output", (WIDTH, WIDTH)),
    ("mlp.gate_proj", "ffn_gate", (HIDDEN, WIDTH)),
    ("mlp.up_proj", "ffn_up", (HIDDEN, WIDTH)),
    ("mlp.down_proj", "ffn_down", (WIDTH, HIDDEN)),
]

# A SentencePiece vocabulary with nothing but its control tokens and the bytes.
TOKENS = [
    ("<unk>", gguf.TokenType.UNKNOWN),
    ("<s>", gguf.TokenType.CONTROL),
    ("</s>", gguf.TokenType.CONTROL),
    *((f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)),
]


def add_metadata(writer: gguf.GGUFWriter) -> None:
    writer.add_name("lorabake-sample")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(LAYERS)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in TOKENS])
    writer.add_token_types([kind for _, kind in TOKENS])
    writer.add_token_scores([0.0] * len(TOKENS))


def write_model(path: Path, random: np.random.RandomState) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    add_metadata(writer)
    matrices = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH)}
    matrices |= {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for _, name, shape in LINEAR_LAYERS}
    for name, shape in matrices.items():
        blocks = gguf.quantize(normal(random, WEIGHT_DEVIATION, shape), gguf.GGMLQuantizationType.Q4_0)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    for name in ["output", *(f"blk.{layer}.{part}" for layer in range(LAYERS) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_adapter(folder: Path, random: np.random.RandomState) -> None:
    factors = {}
    for layer in range(LAYERS):
        for name, _, (rows, columns) in LINEAR_LAYERS:
            module = f"base_model.model.model.layers.{layer}.{name}"
            factors[f"{module}.lora_A.weight"] = normal(random, FACTOR_DEVIATION, (RANK, columns))
            factors[f"{module}.lora_B.weight"] = normal(random, FACTOR_DEVIATION, (rows, RANK))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": "lorabake-sample",
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": [name.partition(".")[2] for name, _, _ in LINEAR_LAYERS],
    }
    save_file(factors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_bytes(f"{json.dumps(config, indent=2)}\n".encode())


def normal(random: np.random.RandomState, deviation: float, shape: tuple[int, int]) -> np.ndarray:
    return random.normal(0, deviation, shape).astype(np.float32)


def make_sample(folder: Path) -> None:
    (folder / "adapter").mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(0)  # NumPy's old generator, whose stream is the same in every release
    write_model(folder / "model.gguf", random)
    write_adapter(folder / "adapter", random)


if __name__ == "__main__":
    make_sample(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "sample")
