"""The adapters: their tensors, and the multiply-adds that merging them needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..workloads import factors, normal
from .models import Model, Module, Weight

LOKR_FACTOR = 8


@dataclass(frozen=True)
class Adapter:
    algorithm: str = "LoRA"
    rank: int = 16
    dialect: str = "peft"  # a folder in F32; "diffusers", "lora_unet" and "lycoris" are single files in F16
    only: str = ""  # a part of the names of the modules that it adapts
    seed: int = 0

    def file_name(self, model: Model) -> str:
        """Models that differ only in their types share their adapters."""
        shape = f"{model.architecture}-{sum(weight.size for weight in self.weights(model)) // 10**6}m"
        suffix = {"peft": "", "gguf": ".gguf"}.get(self.dialect, ".safetensors")
        return f"{shape}-{self.algorithm}-r{self.rank}-{self.seed}{suffix}".lower()

    def weights(self, model: Model) -> list[Weight]:
        return [weight for weight in model.weights if weight.modules and self.only in weight.modules[0].name]

    def key(self, module: Module) -> str:
        if self.dialect in ("lora_unet", "lycoris"):
            return f"{self.dialect}_{module.name.replace('.', '_')}"
        return {"peft": "base_model.model.", "diffusers": "transformer."}[self.dialect] + module.name

    def tensors(self, model: Model) -> Iterator[tuple[str, np.ndarray]]:
        for weight in self.weights(model):
            for module in weight.modules:
                for suffix, tensor in _module_tensors(self, module.rows, weight.inputs).items():
                    yield f"{self.key(module)}.{suffix}", tensor

    def multiply_adds(self, model: Model) -> int:
        """The fewest that any method needs. DoRA adds a sum of squares and a scaling to LoRA's product."""
        each = {"LoRA": self.rank, "DoRA": self.rank + 2, "LoHa": 2 * self.rank + 1, "LoKr": 1}[self.algorithm]
        return each * sum(weight.size for weight in self.weights(model))


@cache
def _module_tensors(adapter: Adapter, rows: int, inputs: tuple[int, ...]) -> dict[str, np.ndarray]:
    make = {"LoRA": _lora, "DoRA": _dora, "LoHa": _loha, "LoKr": _lokr}[adapter.algorithm]
    tensors = make(adapter, rows, inputs)
    if adapter.dialect == "peft":
        return tensors
    return {suffix: np.asarray(tensor, np.float16) for suffix, tensor in tensors.items()}


def _lora(adapter: Adapter, rows: int, inputs: tuple[int, ...]) -> dict[str, np.ndarray]:
    down, up = factors(rows, math.prod(inputs), adapter.rank, adapter.seed)
    if adapter.dialect == "peft":
        return {"lora_A.weight": down, "lora_B.weight": up}
    if adapter.dialect == "diffusers":  # which has no alpha
        return {"lora_A.weight": down, "lora_B.weight": 2 * up}
    down, up = down.reshape(-1, *inputs), up.reshape(up.shape + (1,) * (len(inputs) - 1))
    return {"lora_down.weight": down, "lora_up.weight": up, "alpha": np.array(2 * adapter.rank)}


def _dora(adapter: Adapter, rows: int, inputs: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The magnitude is the mean norm of a row, which is 1 or 2% from each row's own."""
    magnitude = np.full(rows, 0.02 * math.sqrt(inputs[0]), np.float32)
    return _lora(adapter, rows, inputs) | {"lora_magnitude_vector": magnitude}


def _loha(adapter: Adapter, rows: int, inputs: tuple[int, ...]) -> dict[str, np.ndarray]:
    down, up = factors(rows, inputs[0], adapter.rank, adapter.seed)
    second_up = normal(10, rows, adapter.rank, deviation=adapter.rank**-0.5)
    second = {"hada_w2_a": second_up, "hada_w2_b": normal(11, adapter.rank, *inputs, deviation=1)}
    return {"hada_w1_a": up, "hada_w1_b": down, **second, "alpha": np.array(2 * adapter.rank)}


def _lokr(adapter: Adapter, rows: int, inputs: tuple[int, ...]) -> dict[str, np.ndarray]:
    down, up = factors(rows // LOKR_FACTOR, inputs[0] // LOKR_FACTOR, adapter.rank, adapter.seed)
    first = normal(10, LOKR_FACTOR, LOKR_FACTOR, deviation=1)
    return {"lokr_w1": first, "lokr_w2_a": up, "lokr_w2_b": down, "alpha": np.array(2 * adapter.rank)}
