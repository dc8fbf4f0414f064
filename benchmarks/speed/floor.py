"""The multiply-adds that no merge can avoid, at the best rate that other libraries reach on this machine."""

import json
import sys
import time
from collections.abc import Callable

import numpy as np

from .. import workloads
from . import timing
from .catalogue import Workload

SIDE = 4096  # of the matrices whose product gives the peak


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


def product_seconds(workload: Workload, peak: float) -> float:
    return sum(adapter.multiply_adds(workload.model) for adapter in workload.adapters) / peak


if __name__ == "__main__":
    print(json.dumps(_product_rates(int(sys.argv[1]))))
