"""The inputs of the speed benchmarks: a Llama-shaped model with 973 million adapted weights, and adapters for it.

The weights are random, and every layer holds the same ones, so that making a file costs little more than writing it.
No tool's time depends on the values.
"""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from safetensors.numpy import save_file

from lorabake import _core

LAYERS, WIDTH, FEED_FORWARD, HEADS, KEY_VALUE_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 4096
KEY_VALUE_WIDTH = WIDTH // HEADS * KEY_VALUE_HEADS
DEFAULT_CACHE = Path(__file__).parents[1] / ".cache" / "benchmarks"

METADATA = {
    "llama.block_count": LAYERS,
    "llama.context_length": 2048,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": FEED_FORWARD,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": KEY_VALUE_HEADS,
    "llama.vocab_size": VOCABULARY,
}


class Linear(NamedTuple):
    gguf_name: str
    module: str
    rows: int
    columns: int


LINEARS = (
    Linear("attn_q", "self_attn.q_proj", WIDTH, WIDTH),
    Linear("attn_k", "self_attn.k_proj", KEY_VALUE_WIDTH, WIDTH),
    Linear("attn_v", "self_attn.v_proj", KEY_VALUE_WIDTH, WIDTH),
    Linear("attn_output", "self_attn.o_proj", WIDTH, WIDTH),
    Linear("ffn_gate", "mlp.gate_proj", FEED_FORWARD, WIDTH),
    Linear("ffn_up", "mlp.up_proj", FEED_FORWARD, WIDTH),
    Linear("ffn_down", "mlp.down_proj", WIDTH, FEED_FORWARD),
)


def normal(seed: int, *shape: int, deviation: float = 0.02) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * deviation


@cache
def encoded(rows: int, columns: int, type_name: str) -> np.ndarray:
    """Random weights of this shape in this type, as bytes with a row of blocks to a row."""
    data = _core.quantize(normal(rows + columns, rows, columns), type_name, columns)
    return np.frombuffer(data, np.uint8).reshape(rows, -1)


def tensor_type(mix: str, name: str, layer: int, layers: int = LAYERS) -> str:
    """In Q4_K_M, as in llama-quantize's, half of the value and down projections have more bits."""
    if mix != "Q4_K_M":
        return mix
    has_more_bits = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if name == "token_embd" or (name in ("attn_v", "ffn_down") and has_more_bits) else "Q4_K"


def linear_layers(layers: int = LAYERS) -> Iterator[tuple[int, Linear]]:
    return ((layer, linear) for layer in range(layers) for linear in LINEARS)


def _write_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_model(path: Path, mix: str, layers: int = LAYERS) -> None:
    """A GGUF in the mix "Q4_K_M", or in one type such as "Q8_0" or "BF16"."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {**METADATA, "llama.block_count": layers}.items():
        writer.add_uint32(key, value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])

    def add(name: str, rows: int, columns: int, type_name: str) -> None:
        writer.add_tensor(name, encoded(rows, columns, type_name), raw_dtype=gguf.GGMLQuantizationType[type_name])

    add("token_embd.weight", VOCABULARY, WIDTH, tensor_type(mix, "token_embd", 0))
    for layer, (name, _, rows, columns) in linear_layers(layers):
        add(f"blk.{layer}.{name}.weight", rows, columns, tensor_type(mix, name, layer, layers))
    norms = [f"blk.{layer}.{part}_norm" for layer in range(layers) for part in ("attn", "ffn")]
    for name in [*norms, "output_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    _write_gguf(writer)


def _factors(linear: Linear, rank: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Down and up, for a change of about a hundredth of a 4-bit step, as training leaves."""
    down = normal(2 * seed, rank, linear.columns, deviation=0.01)
    return down, normal(2 * seed + 1, linear.rows, rank, deviation=0.005 / rank**0.5)


def make_peft_adapter(folder: Path, rank: int = 16, layers: int = LAYERS, seed: int = 0) -> None:
    tensors = {}
    for index, (layer, linear) in enumerate(linear_layers(layers)):
        module = f"base_model.model.model.layers.{layer}.{linear.module}"
        down, up = _factors(linear, rank, 1000 * seed + index)
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [linear.module.split(".")[1] for linear in LINEARS]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def make_gguf_adapter(path: Path, rank: int = 16, layers: int = LAYERS) -> None:
    """An adapter of the same size in llama.cpp's format, the only one that its tools read."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2 * rank)
    for index, (layer, linear) in enumerate(linear_layers(layers)):
        for suffix, factor in zip(("lora_a", "lora_b"), _factors(linear, rank, index), strict=True):
            writer.add_tensor(f"blk.{layer}.{linear.gguf_name}.weight.{suffix}", factor)
    _write_gguf(writer)


def make_sharded_model(folder: Path, layers: int, layers_per_shard: int = 16) -> None:
    """A Hugging Face folder in F16."""
    folder.mkdir(parents=True)
    count = -(-layers // layers_per_shard)
    shards: dict[str, dict[str, np.ndarray]] = {}
    for layer, (_, module, rows, columns) in linear_layers(layers):
        shard = shards.setdefault(f"model-{layer // layers_per_shard + 1:05}-of-{count:05}.safetensors", {})
        shard[f"model.layers.{layer}.{module}.weight"] = encoded(rows, columns, "F16").view(np.float16)
    for name, tensors in shards.items():
        save_file(tensors, folder / name, {"format": "pt"})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())},
        "weight_map": {key: name for name, tensors in shards.items() for key in tensors},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "llama", "num_attention_heads": HEADS, "num_key_value_heads": KEY_VALUE_HEADS}
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": layers}))
