"""What the benchmarks share: the shape of a Llama with 973 million adapted weights, and random values to fill it.

The same million weights repeat throughout, so that making a file costs little more than writing it. An adapter moves
them by a fiftieth of a 4-bit step, as training does; the time of the rounding depends on that size, not on the values.
"""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from lorabake import _core

LAYERS, WIDTH, FEED_FORWARD, HEADS, KEY_VALUE_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 4096
KEY_VALUE_WIDTH = WIDTH // HEADS * KEY_VALUE_HEADS
DISTINCT_WEIGHTS = 256 * 4093  # a prime number of blocks, so that neighbouring rows differ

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
def _distinct_blocks(type_name: str) -> np.ndarray:
    return np.frombuffer(_core.quantize(normal(0, DISTINCT_WEIGHTS), type_name, 256), np.uint8)


def encoded(rows: int, columns: int, type_name: str) -> np.ndarray:
    """Random weights of this shape in this type, as bytes with a row of blocks to a row."""
    blocks = _distinct_blocks(type_name)
    return np.resize(blocks, (rows, columns * blocks.size // DISTINCT_WEIGHTS))


def tensor_type(mix: str, name: str, layer: int, layers: int = LAYERS) -> str:
    """In Q4_K_M, as in llama-quantize's, half of the value and down projections have more bits."""
    if mix != "Q4_K_M":
        return mix
    has_more_bits = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if name == "token_embd" or (name in ("attn_v", "ffn_down") and has_more_bits) else "Q4_K"


def linear_layers(layers: int = LAYERS) -> Iterator[tuple[int, Linear]]:
    return ((layer, linear) for layer in range(layers) for linear in LINEARS)


def factors(rows: int, columns: int, rank: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Down and up, for an alpha of twice the rank."""
    down = normal(2 * seed + 1, rank, columns, deviation=0.01)
    return down, normal(2 * seed + 2, rows, rank, deviation=0.005 / rank**0.5)


def make_peft_adapter(folder: Path, rank: int = 16, layers: int = LAYERS, seed: int = 0) -> None:
    tensors = {}
    for index, (layer, linear) in enumerate(linear_layers(layers)):
        module = f"base_model.model.model.layers.{layer}.{linear.module}"
        down, up = factors(linear.rows, linear.columns, rank, 1000 * seed + index)
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [linear.module.split(".")[1] for linear in LINEARS]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
