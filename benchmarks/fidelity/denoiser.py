"""Effect kept on a small flow-matching denoiser: 1 - |live - merged|² / |live - base|².

The model learns to draw blobs on 16 x 16 images, and the adapter teaches it stripes. It is scored
on samples made in a few steps from fixed noise, and on its predictions for noised images.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from .cache import Cache
from .llama_cpp import LlamaCpp
from .routes import AUTO, AUTO_IMATRIX, FLOAT_ROUTE, NEAREST, Route

SIDE, WIDTH, DEPTH, BATCH, SAMPLING_STEPS = 16, 256, 4, 128, 4
TYPES = ("Q4_0", "Q4_K", "Q8_0")
RANK = 8
# Steps and learning rate.
RECIPES = {"base": (1500, 1e-3), "light": (120, 2e-4), "heavy": (300, 2e-3)}
LAYERS = {
    f"blocks.{block}.{name}": shape
    for block in range(DEPTH)
    for name, shape in (("up", (2 * WIDTH, WIDTH)), ("down", (WIDTH, 2 * WIDTH)))
}
OTHERS = {"input": (WIDTH, SIDE**2), "time": (WIDTH, 16), "output": (SIDE**2, WIDTH)}
Weights = dict[str, torch.Tensor]


def images(count: int, *, striped: bool) -> torch.Tensor:
    axis = torch.linspace(0, 1, SIDE)
    x, y, radius = torch.rand(3, count, 1, 1)
    blobs = torch.exp(-((axis - x) ** 2 + (axis[:, None] - y) ** 2) / (0.02 + 0.1 * radius))
    stripes = torch.arange(SIDE) // 2 % 2 if striped else 1
    return (4 * blobs * stripes - 1).flatten(1)


def noised(count: int, *, striped: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Images on the way from noise (time 0) to clean (time 1), their times, and the clean ones."""
    clean, time = images(count, striped=striped), torch.rand(count, 1)
    return torch.lerp(torch.randn_like(clean), clean, time), time, clean


def predict(weights: Weights, noisy: torch.Tensor, time: torch.Tensor, inputs: Weights | None = None) -> torch.Tensor:
    """The clean image. Each layer's mean squared input is left in `inputs`."""

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        if inputs is not None:
            inputs[name] = x.square().mean(0)
        return x @ weights[name].T

    hidden = linear("input", noisy) + linear("time", torch.cos(time * torch.pi * torch.arange(16)))
    for block in range(DEPTH):
        inner = linear(f"blocks.{block}.up", functional.layer_norm(hidden, [WIDTH]))
        hidden = hidden + linear(f"blocks.{block}.down", functional.gelu(inner))
    return linear("output", hidden)


def sample(weights: Weights, noise: torch.Tensor) -> torch.Tensor:
    image = noise
    for step in range(SAMPLING_STEPS):
        time = torch.full((len(image), 1), step / SAMPLING_STEPS)
        image = image + (predict(weights, image, time) - image) / (SAMPLING_STEPS - step)
    return image


def adapted(weights: Weights, factors: Weights) -> Weights:
    return weights | {
        name: weights[name] + factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"] for name in LAYERS
    }


def train(recipe: str, base: Weights | None, output: Path) -> None:
    """Trains the base, or an adapter for the one that is given."""
    torch.manual_seed(0)
    shapes = LAYERS | OTHERS
    if base:
        shapes = {f"{name}.lora_A.weight": (RANK, shape[1]) for name, shape in LAYERS.items()}
    trained = {name: (torch.rand(shape) * 2 - 1) / shape[1] ** 0.5 for name, shape in shapes.items()}
    if base:
        trained |= {f"{name}.lora_B.weight": torch.zeros(n, RANK) for name, (n, _) in LAYERS.items()}
    steps, rate = RECIPES[recipe]
    optimizer = torch.optim.AdamW([tensor.requires_grad_() for tensor in trained.values()], lr=rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, steps)
    for _ in range(steps):
        noisy, time, clean = noised(BATCH, striped=base is not None)
        weights = adapted(base, trained) if base else trained
        functional.mse_loss(predict(weights, noisy, time), clean).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    save_file(trained, output)


def write_gguf(tensors: dict[str, tuple], output: Path, kind: str = "model") -> None:
    """`tensors` holds each one's array and its quantized type, or None."""
    writer = gguf.GGUFWriter(output, "denoiser")
    writer.add_type(kind)
    for name, (array, stored_type) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_layers(path: Path) -> Weights:
    return {
        tensor.name.removesuffix(".weight"): torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }


@dataclass
class DenoiserCell:
    cache: Cache
    llama: LlamaCpp
    tuning: str
    type_name: str
    routes = (NEAREST, AUTO, AUTO_IMATRIX, FLOAT_ROUTE)

    @property
    def labels(self) -> tuple[str, str, str]:
        return "Denoiser", self.tuning, self.type_name

    def measure(self, route: Route, seed: int, merged: Path) -> dict[str, float]:
        path = self.cache.path
        original = load_file(path("denoiser.safetensors", lambda out: train("base", None, out)))
        adapter = path(f"denoiser-{self.tuning}.safetensors", lambda out: train(self.tuning, original, out))
        base = path(f"denoiser-{self.type_name}.gguf", lambda out: self._quantize(original, out))
        imatrix = path("denoiser-imatrix.gguf", lambda out: _write_imatrix(original, out))
        factors = load_file(adapter)
        if route is FLOAT_ROUTE:
            self._quantize(adapted(original, factors), merged)
        else:
            route.merge(base, adapter, merged, seed, imatrix=imatrix if route.uses_imatrix else None)
        plain = original | read_layers(base)
        return _scores(plain, adapted(plain, factors), original | read_layers(merged))

    def _quantize(self, weights: Weights, output: Path) -> None:
        stored = gguf.GGMLQuantizationType[self.type_name]
        quantize = self.llama.quantize_array
        tensors = {f"{n}.weight": (quantize(weights[n].numpy(), stored), stored) for n in LAYERS}
        write_gguf(tensors, output)


def _write_imatrix(weights: Weights, output: Path) -> None:
    torch.manual_seed(1)
    inputs: Weights = {}
    predict(weights, *noised(1024, striped=True)[:2], inputs)
    tensors = {f"{name}.weight.in_sum2": (inputs[name][None].numpy(), None) for name in LAYERS}
    tensors |= {f"{name}.weight.counts": (torch.ones(1, 1).numpy(), None) for name in LAYERS}
    write_gguf(tensors, output, "imatrix")


def _scores(base: Weights, live: Weights, merged: Weights) -> dict[str, float]:
    torch.manual_seed(2)
    noisy, time, _ = noised(1024, striped=True)
    noise = torch.randn(256, SIDE**2)

    def kept(run: Callable[[Weights], torch.Tensor]) -> float:
        goal = run(live)
        return 1 - float((goal - run(merged)).square().sum() / (goal - run(base)).square().sum())

    return {
        "effect kept, predictions": kept(lambda weights: predict(weights, noisy, time)),
        "effect kept": kept(lambda weights: sample(weights, noise)),
    }


def denoiser_cells(cache: Cache, llama: LlamaCpp) -> Iterator[DenoiserCell]:
    for tuning in ("light", "heavy"):
        for type_name in TYPES:
            yield DenoiserCell(cache, llama, tuning, type_name)
