"""The arithmetic that no merge can avoid, at the best rate that this machine shows for each part of it."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from lorabake import _core

from .. import workloads
from . import timing
from .catalogue import Workload
from .models import INT8
from .timing import CORES

SIDE = 4096  # of the matrices whose product gives the peak
TILE = (16, 256)  # as a merge's; with its change it fits the first-level cache


def _best_seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def _product_rates(side: int) -> dict[str, float]:
    import torch

    left, right, out = (workloads.normal(seed, side, side) for seed in range(3))
    tensors = [torch.from_numpy(matrix) for matrix in (left, right, out)]
    products = {
        "NumPy": lambda: np.matmul(left, right, out=out),
        "PyTorch": lambda: torch.mm(*tensors[:2], out=tensors[2]),
    }
    return {library: side**3 / _best_seconds(product, 4) for library, product in products.items()}


def product_rates(tiny: bool) -> dict[str, float]:
    """f32 multiply-adds a second on all cores, by library. A fresh process, since they fix their threads on import."""
    return json.loads(timing.run_for_output(timing.module(__spec__.name, 256 if tiny else SIDE))[1])


@cache
def encoder_rate(type_name: str, requantizes: bool) -> float:
    """Weights a second, with every core encoding one tile over and over."""
    rows, columns = TILE
    blocks, change = workloads.encoded(rows, columns, type_name), workloads.normal(1, rows, columns, deviation=1e-4)
    if requantizes:  # the whole weights are the change, to blocks of zeros
        blocks, change = np.zeros_like(blocks), workloads.normal(1, rows, columns)
    repeats = 2_000 if requantizes else 10_000
    encode = partial(_core.repeat_encoder, type_name, blocks, change, columns, repeats)
    with ThreadPoolExecutor(CORES) as pool:
        seconds = _best_seconds(lambda: list(pool.map(lambda _: encode(), range(CORES))), 5)
    return CORES * repeats * rows * columns / seconds


def encoder_seconds(workload: Workload) -> float:
    """The encoder's part of the floor. Only a build with test hooks can time it, for ggml's types; else it is 0."""
    if not _core.has_test_hooks:
        return 0.0
    counts: Counter[tuple[str, bool]] = Counter()
    adapted = {weight.name for adapter in workload.adapters for weight in adapter.weights(workload.model)}
    for before, after in zip(workload.model.weights, (workload.becomes or workload.model).weights, strict=True):
        if after.type != INT8 and (before.name in adapted or before.type != after.type):
            counts[after.type, before.type != after.type] += before.size
    return sum(count / encoder_rate(*kind) for kind, count in counts.items())


def product_seconds(workload: Workload, peak: float) -> float:
    return sum(adapter.multiply_adds(workload.model) for adapter in workload.adapters) / peak


if __name__ == "__main__":
    print(json.dumps(_product_rates(int(sys.argv[1]))))
