"""Effect kept on a small diffusion transformer: 1 - |live - merged|² / |live - base|².

The model has attention, feed-forward and adaLN layers, and predicts the velocity of a rectified flow, as Flux does.
It learns to draw two coloured discs where a prompt says. The adapters teach it a tint, rings and stripes. It is scored
on samples made from fixed noise, and on its predictions for noised images.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import gguf
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from .cache import Cache
from .llama_cpp import LlamaCpp
from .routes import AUTO, AUTO_IMATRIX, FLOAT_ROUTE, NEAREST, Route

SIDE, PATCH, PROMPT = 16, 4, 12
TOKENS, PIXELS = (SIDE // PATCH) ** 2, 3 * PATCH**2
WIDTH, HEADS, DEPTH, RANK = 256, 4, 4, 8
BATCH, SAMPLING_STEPS = 24, 8
TYPES = ("Q2_K", "Q3_K", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
# Steps and learning rate.
RECIPES = {"base": (1200, 1e-3), "light": (80, 1e-4), "medium": (120, 4e-4), "heavy": (200, 2e-3)}
BLOCK = {"qkv": (3 * WIDTH, WIDTH), "proj": (WIDTH, WIDTH), "up": (2 * WIDTH, WIDTH), "down": (WIDTH, 2 * WIDTH)}
LAYERS = {f"blocks.{block}.{name}": shape for block in range(DEPTH) for name, shape in BLOCK.items()}
# These stay floats, and no adapter changes them.
OTHERS = {
    "input": (WIDTH, PIXELS),
    "position": (TOKENS, WIDTH),
    "condition": (WIDTH, 16 + PROMPT),
    "modulation": (6 * WIDTH, WIDTH),
    "modulation_table": (DEPTH, 6 * WIDTH),
    "output": (PIXELS, WIDTH),
}
Weights = dict[str, torch.Tensor]


def images(prompts: torch.Tensor, style: str) -> torch.Tensor:
    """As patches. A prompt gives each disc's place, radius and colour; the background is left to chance."""
    axis = torch.linspace(0, 1, SIDE)
    image = torch.rand(len(prompts), 3, 1, 1) * 0.4
    for disc in prompts[..., None, None].chunk(2, 1):
        x, y, radius, colour = disc.split([1, 1, 1, 3], 1)
        distance = torch.hypot(axis - x, axis[:, None] - y) / (0.2 + 0.25 * radius)
        hole = torch.sigmoid(10 * (distance - 0.5)) if style == "medium" else 1
        image = image + (colour - image) * torch.sigmoid(10 * (1 - distance)) * hole
    if style == "light":
        image = image * torch.tensor([1.2, 1.0, 0.7])[:, None, None]
    if style == "heavy":
        image = image * (torch.arange(SIDE) // 2 % 2)
    return functional.unfold(4 * image - 1.3, PATCH, stride=PATCH).mT


def noised(count: int, style: str) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """Images on the way from noise (time 0) to clean (time 1) with their times and prompts, and their velocities."""
    prompts, time = torch.rand(count, PROMPT), torch.rand(count, 1)
    clean = images(prompts, style)
    noise = torch.randn(clean.shape)
    return (torch.lerp(noise, clean, time[..., None]), time, prompts), clean - noise


def predict(
    weights: Weights, noisy: torch.Tensor, time: torch.Tensor, prompts: torch.Tensor, inputs: Weights | None = None
) -> torch.Tensor:
    """The velocity. Each layer's mean squared input is left in `inputs`."""

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        if inputs is not None:
            inputs[name] = x.flatten(0, -2).square().mean(0)
        return functional.linear(x, weights[name])

    def modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, [WIDTH]) * (1 + scale) + shift

    condition = linear("condition", torch.cat([torch.cos(time * torch.arange(16) * 2), 8 * prompts - 4], 1))
    modulation = linear("modulation", functional.silu(condition))
    hidden = linear("input", noisy) + 10 * weights["position"] + condition[:, None]
    for block in range(DEPTH):
        own = (modulation + weights["modulation_table"][block])[:, None].chunk(6, -1)
        qkv = linear(f"blocks.{block}.qkv", modulated(hidden, *own[:2])).unflatten(-1, (3, HEADS, -1))
        attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        hidden = hidden + (1 + own[2]) * linear(f"blocks.{block}.proj", attended)
        inner = functional.gelu(linear(f"blocks.{block}.up", modulated(hidden, *own[3:5])))
        hidden = hidden + (1 + own[5]) * linear(f"blocks.{block}.down", inner)
    return linear("output", hidden)


def sample(weights: Weights, noise: torch.Tensor, prompts: torch.Tensor) -> torch.Tensor:
    image = noise
    for step in range(SAMPLING_STEPS):
        time = torch.full((len(image), 1), step / SAMPLING_STEPS)
        image = image + predict(weights, image, time, prompts) / SAMPLING_STEPS
    return image


def adapted(weights: Weights, factors: Weights) -> Weights:
    return weights | {
        name: weights[name] + factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"] for name in LAYERS
    }


def train(recipe: str, base: Weights | None, output: Path) -> None:
    """Trains the base, or an adapter for the one that is given."""
    torch.manual_seed(0)
    if base:
        shapes = {f"{name}.lora_A.weight": (RANK, columns) for name, (_, columns) in LAYERS.items()}
        trained = {name: (torch.rand(shape) * 2 - 1) / shape[1] ** 0.5 for name, shape in shapes.items()}
        trained |= {f"{name}.lora_B.weight": torch.zeros(rows, RANK) for name, (rows, _) in LAYERS.items()}
    else:  # small, so that most of each weight is learnt
        trained = {name: torch.randn(shape) * 0.01 for name, shape in (LAYERS | OTHERS).items()}
    steps, rate = RECIPES[recipe]
    optimizer = torch.optim.AdamW([tensor.requires_grad_() for tensor in trained.values()], lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 2 - 2 * step / steps, 1))
    for _ in range(steps):
        given, velocity = noised(BATCH, recipe)
        functional.mse_loss(predict(adapted(base, trained) if base else trained, *given), velocity).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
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
        original = load_file(path("dit.safetensors", lambda out: train("base", None, out)))
        adapter = path(f"dit-{self.tuning}.safetensors", lambda out: train(self.tuning, original, out))
        base = path(f"dit-{self.type_name}.gguf", lambda out: self._quantize(original, out))
        imatrix = path("dit-imatrix.gguf", lambda out: _write_imatrix(original, out))
        factors = load_file(adapter)
        if route is FLOAT_ROUTE:
            self._quantize(adapted(original, factors), merged)
        else:
            route.merge(base, adapter, merged, seed, imatrix=imatrix if route.uses_imatrix else None)
        plain = original | read_layers(base)
        return _scores(plain, adapted(plain, factors), original | read_layers(merged), self.tuning)

    def _quantize(self, weights: Weights, output: Path) -> None:
        stored = gguf.GGMLQuantizationType[self.type_name]
        quantize = self.llama.quantize_array
        tensors = {f"{n}.weight": (quantize(weights[n].numpy(), stored), stored) for n in LAYERS}
        write_gguf(tensors, output)


def _write_imatrix(weights: Weights, output: Path) -> None:
    torch.manual_seed(1)
    inputs: Weights = {}
    predict(weights, *noised(256, "base")[0], inputs)
    tensors = {f"{name}.weight.in_sum2": (inputs[name][None].numpy(), None) for name in LAYERS}
    tensors |= {f"{name}.weight.counts": (torch.ones(1, 1).numpy(), None) for name in LAYERS}
    write_gguf(tensors, output, "imatrix")


def _scores(base: Weights, live: Weights, merged: Weights, style: str) -> dict[str, float]:
    torch.manual_seed(2)
    given, _ = noised(64, style)
    noise, prompts = torch.randn(16, TOKENS, PIXELS), torch.rand(16, PROMPT)

    def kept(run: Callable[[Weights], torch.Tensor]) -> float:
        goal = run(live)
        return 1 - float((goal - run(merged)).square().sum() / (goal - run(base)).square().sum())

    def distance(weights: Weights) -> float:
        """From the live weights, as a share of the base's, in the median layer."""
        return median(float((weights[name] - live[name]).norm() / base[name].norm()) for name in LAYERS)

    return {
        "change": distance(base),
        "noise": distance(merged),
        "effect kept, predictions": kept(lambda weights: predict(weights, *given)),
        "effect kept": kept(lambda weights: sample(weights, noise, prompts)),
    }


def denoiser_cells(cache: Cache, llama: LlamaCpp) -> Iterator[DenoiserCell]:
    for tuning in ("light", "medium", "heavy"):
        for type_name in TYPES:
            yield DenoiserCell(cache, llama, tuning, type_name)
