"""A peer: the plain loop of dequantize, add and quantize, with PyTorch and the `gguf` package's codecs.

That package cannot write K-quants, so they become Q8_0, which is far less work. Of the tensors that are alike the loop
does one in so many, and prints the seconds that the others would have added.
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import gguf
import torch
from safetensors import safe_open

from .catalogue import catalogue
from .inputs import Inputs


def change(factors: dict[str, torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    """Every adapter here has a scale of 2, or has it folded into its factors."""
    if "hada_w1_a" in factors:
        return 2 * (factors["hada_w1_a"] @ factors["hada_w1_b"]) * (factors["hada_w2_a"] @ factors["hada_w2_b"])
    if "lokr_w1" in factors:
        return torch.kron(2 * factors["lokr_w1"], factors["lokr_w2_a"] @ factors["lokr_w2_b"])
    if "lora_up.weight" in factors:
        return (2 * factors["lora_up.weight"].flatten(1)) @ factors["lora_down.weight"].flatten(1)
    if "lora_magnitude_vector" not in factors:
        return factors["lora_B.weight"] @ factors["lora_A.weight"]
    moved = torch.addmm(weight, factors["lora_B.weight"], factors["lora_A.weight"], alpha=2)
    return moved.mul_((factors["lora_magnitude_vector"] / moved.norm(dim=1))[:, None]).sub_(weight)


def merged(stored: gguf.ReaderTensor, parts: list[tuple[int, dict[str, torch.Tensor]]]) -> memoryview:
    weight = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type)).flatten(1)
    for piece, (_, factors) in zip(weight.split([rows for rows, _ in parts]), parts, strict=True):
        piece += change(factors, piece)
    is_k_quant = stored.tensor_type.name.endswith("_K")
    return gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q8_0 if is_k_quant else stored.tensor_type).data


def main(name: str, folder: str, tiny: str, one_in: str, output: str) -> None:
    workload, inputs = catalogue(bool(int(tiny)))[name], Inputs(Path(folder))
    model, (adapter,) = workload.model, workload.adapters
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(inputs.model(model)).tensors}
    path = inputs.adapter(model, adapter)
    file = safe_open(path / "adapter_model.safetensors" if path.is_dir() else path, "pt")
    keys = defaultdict(dict)
    for key in file.keys():  # noqa: SIM118 (not a dict)
        module, dot, role = key.rpartition(".lora_") if ".lora_" in key else key.rpartition(".")
        keys[module][dot[1:] + role] = key
    alike = defaultdict(list)
    for weight in adapter.weights(model):
        alike[weight.shape, weight.type, len(weight.modules)].append(weight)

    torch.ones(512, 512) @ torch.ones(512, 512)  # starts the threads, at a cost that must not be scaled
    spared, done = 0.0, 0
    with Path(output).open("wb") as out:
        for group in alike.values():
            started, chosen = time.perf_counter(), group[:: int(one_in)]
            for weight in chosen:
                parts = [
                    (
                        module.rows,
                        {role: file.get_tensor(key).float() for role, key in keys[adapter.key(module)].items()},
                    )
                    for module in weight.modules
                ]
                out.write(merged(stored[weight.name], parts))
                done += weight.size
            spared += (time.perf_counter() - started) * (len(group) / len(chosen) - 1)
    share = done / sum(weight.size for weight in adapter.weights(model))
    print(json.dumps({"seconds": spared, "share": share, "widened": any(kind[1].endswith("_K") for kind in alike)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
