"""Merging into one of llama-quantize's mixes, beside llama-quantize on the model that is merged already.

By default on three made-up models. Given a real model, it also compares perplexities. See docs/performance.md.
"""

import argparse
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf

from .. import workloads
from . import models, timing
from .adapters import Adapter
from .inputs import Inputs
from .models import Model
from .peers import QUANTIZE
from .timing import Command

PERPLEXITY = "llama-perplexity"
CONTEXT, EXPERTS = 512, 16
UNEVEN_WIDTH = 1920  # 7.5 blocks of a K-quant


def made_up(layers: int) -> dict[str, Model]:
    dense, experts = models.llama("F16", layers), models.mixture_of_experts(layers, EXPERTS)
    in_f16 = tuple(weight if weight.type == "F32" else weight._replace(type="F16") for weight in experts.weights)
    return {
        "Dense": dense,
        f"{EXPERTS} experts": replace(experts, name=f"F16-{experts.name}", weights=in_f16),
        f"Width {UNEVEN_WIDTH}": replace(dense, name=f"uneven-{dense.name}", weights=tuple(narrowed(dense))),
    }


def narrowed(model: Model) -> Iterator[models.Weight]:
    for weight in model.weights:
        shape = tuple(UNEVEN_WIDTH if size == workloads.WIDTH else size for size in weight.shape)
        yield weight._replace(shape=shape, modules=tuple(module._replace(rows=shape[0]) for module in weight.modules))


def timed(command: Command) -> tuple[float, float]:
    """Seconds on the clock, and seconds of the processors, which other work on the machine does not inflate."""
    before = os.times()
    seconds, after = timing.run(command).seconds, os.times()
    return seconds, after.children_user + after.children_system - before.children_user - before.children_system


def types_of(path: Path) -> dict[str, int]:
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def scores(exact: Path, quantized: list[Path], options: argparse.Namespace) -> Iterator[str]:
    """Each file's perplexity, and its Kullback-Leibler divergence from the exact model."""
    logits = ["--kl-divergence-base", exact.with_suffix(".logits"), "-c", str(CONTEXT), "-t", str(options.threads)]
    timing.run([PERPLEXITY, "-m", exact, "-f", options.text, "--chunks", str(options.chunks), *logits])
    for path in quantized:
        command = [PERPLEXITY, "-m", path, "--kl-divergence", *logits]
        log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
        perplexity, divergence = (re.search(rf"Mean\s+{name}\s*:\s*([\d.]+)", log) for name in (r"PPL\(Q\)", "KLD"))
        yield f"{float(perplexity[1]):.2f}, {float(divergence[1]):.4f}"


def compare(model: Path, adapter: Path, scratch: Path, options: argparse.Namespace) -> list[str]:
    timing.clear(scratch)
    exact, ours, theirs = (scratch / f"{name}.gguf" for name in ("exact", "ours", "theirs"))
    merge = timing.module("lorabake", "-q", "-m", model, "--lora", adapter, "-t", options.threads)
    timing.run([*merge, "-o", exact])
    timing.warm(model, exact)
    our_times = timed([*merge, "--type", f"{options.mix}_MIX", "-o", ours])
    their_times = timed([QUANTIZE, exact, theirs, options.mix, str(options.threads)])
    if types_of(ours) != types_of(theirs):
        raise RuntimeError(f"The types of {ours} and {theirs} differ.")
    cells = [
        f"{one:.1f} s, {other:.1f} s: {other / one:.1f}×" for one, other in zip(our_times, their_times, strict=True)
    ]
    return [*cells, *(scores(exact, [ours, theirs], options) if options.text else ("", ""))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.mixes", description=__doc__)
    add = parser.add_argument
    add("--mix", default="Q4_K_M", help="by llama-quantize's name")
    add("--layers", type=int, default=2, help="of the made-up models")
    add("--real", nargs=3, type=Path, metavar=("F16", "ADAPTER", "TEXT"), help="measure this GGUF instead")
    add("--chunks", type=int, default=8, help=f"of the text, of {CONTEXT} tokens each")
    add("--threads", type=int, default=timing.CORES)
    add("--cache", type=Path, default=timing.ROOT / "build" / "speed", help="where the inputs are kept")
    options = parser.parse_args()
    inputs, options.text = Inputs(options.cache.resolve()), None
    if options.real:
        model, adapter, options.text = (path.resolve() for path in options.real)
        cases = {model.stem: (model, adapter)}
    else:
        described = made_up(options.layers).items()
        cases = {title: (inputs.model(model), inputs.adapter(model, Adapter())) for title, model in described}
    print(f"| Model | Time: lorabake, `{QUANTIZE}` | CPU time | lorabake's perplexity, KL | `{QUANTIZE}`'s |")
    print("|---" * 5 + "|")
    for title, (model, adapter) in cases.items():
        print(f"| {' | '.join([title, *compare(model, adapter, inputs.folder / 'scratch', options)])} |", flush=True)
    shutil.rmtree(inputs.folder / "scratch")


if __name__ == "__main__":
    main()
