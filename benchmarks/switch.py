"""Times a switch of adapters on 973 million resident weights, beside the usual way to do it, in one run.

Q4_K_M stands beside decoding, adding and quantizing with ggml; BF16 beside PyTorch's f32 `addmm` and cast. Every side
starts from a pristine copy, writes into the live weights, and has the same threads. The peers find their factors in
memory, ready to use, while lorabake reads its adapter from the file each time.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

import lorabake
import workloads
from lorabake import _core

SCALE = 2.0  # alpha / rank of the workloads' adapters
BAND_ROWS = 128  # ggml's quantizers are given bands of rows, one to a thread, as in llama-quantize


class Layer(NamedTuple):
    """One linear layer, as the peers need it."""

    type: str
    pristine: np.ndarray  # a row of bytes to a row of weights
    live: np.ndarray
    up: torch.Tensor
    down: torch.Tensor


class Peer(NamedTuple):
    name: str
    merge: Callable[[Iterable[Layer], int], None]


def merge_with_ggml(layers: Iterable[Layer], threads: int) -> None:
    def merge_band(layer: Layer, start: int) -> None:
        rows, columns = slice(start, start + BAND_ROWS), layer.down.shape[1]
        band = layer.pristine[rows]
        decoded = _core.Tensor("band", layer.type, (len(band), columns), _core.Source.memory(band)).read_f32()
        values = (SCALE * layer.up[rows] @ layer.down).numpy().ravel() + np.frombuffer(decoded, np.float32)
        layer.live[rows].ravel()[:] = np.frombuffer(_core.quantize(values, layer.type, columns), np.uint8)

    torch.set_num_threads(1)  # the bands are the threads
    bands = [(layer, start) for layer in layers for start in range(0, len(layer.live), BAND_ROWS)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda band: merge_band(*band), bands))


def merge_with_pytorch(layers: Iterable[Layer], threads: int) -> None:
    torch.set_num_threads(threads)
    for layer in layers:
        pristine, live = (torch.from_numpy(data).view(torch.bfloat16) for data in (layer.pristine, layer.live))
        live.copy_(pristine.float().addmm_(layer.up, layer.down, alpha=SCALE))


PEERS = {
    "Q4_K_M": Peer("ggml: decode, add, quantize", merge_with_ggml),
    "BF16": Peer("PyTorch: f32 addmm and cast", merge_with_pytorch),
}


def resident_layers(mix: str, count: int, adapter: Path) -> dict[str, Layer]:
    factors, layers = load_file(adapter / "adapter_model.safetensors"), {}
    for index, (name, module, rows, columns) in workloads.linear_layers(count):
        type_name = workloads.tensor_type(mix, name, index)
        values = workloads.encoded(rows, columns, type_name)
        up, down = (factors[f"base_model.model.model.layers.{index}.{module}.lora_{side}.weight"] for side in "BA")
        layers[f"blk.{index}.{name}.weight"] = Layer(type_name, values, values.copy(), up, down)
    return layers


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_switches(layers: dict[str, Layer], adapters: list[Path], threads: int, repeats: int) -> list[float]:
    """The first switch, which also copies the base; the median of later ones; and the way back to the base."""
    weights = {
        name: lorabake.Blocks(layer.live, layer.type, (len(layer.up), layer.down.shape[1]))
        for name, layer in layers.items()
    }
    metadata = {"general.architecture": "llama", **workloads.METADATA}
    with lorabake.Switcher(weights, metadata=metadata, threads=threads) as switcher:
        reports = [switcher.set(adapters[turn % 2]) for turn in range(repeats + 1)]
        restoring = seconds(lambda: switcher.set([]))
    assert all(len(report.tensors) == len(layers) and report.adapters[0].verdict == "present" for report in reports)
    assert all(np.array_equal(layer.live, layer.pristine) for layer in layers.values())
    return [reports[0].seconds, statistics.median(report.seconds for report in reports[1:]), restoring]


def time_peer(peer: Peer, layers: list[Layer], share: int, threads: int, repeats: int) -> float:
    """Times one in `share` of the layers of each type and shape, and counts the others as equal to them."""
    kinds: dict[tuple[str, tuple[int, ...]], list[Layer]] = {}
    for layer in layers:
        kinds.setdefault((layer.type, layer.live.shape), []).append(layer)
    total = 0.0
    for alike in kinds.values():
        timed = [layer._replace(pristine=layer.pristine.copy()) for layer in alike[::share]]
        runs = [seconds(lambda timed=timed: peer.merge(timed, threads)) for _ in range(repeats)]
        total += statistics.median(runs) * len(alike) / len(timed)
    return total


def measure(mix: str, adapters: list[Path], options: argparse.Namespace) -> str:
    peer, layers = PEERS[mix], resident_layers(mix, options.layers, adapters[0])
    first, switch, restoring = time_switches(layers, adapters, options.threads, options.repeats)
    share, repeats = (options.ggml_share, 1) if peer.merge is merge_with_ggml else (1, options.repeats)
    theirs = time_peer(peer, list(layers.values()), share, options.threads, repeats)
    name = peer.name + (f" (one in {share} of the tensors timed)" if share > 1 else "")
    times = " | ".join(f"{time:.3f} s" for time in (switch, first, restoring))
    return f"| {mix} | {times} | {name} | {theirs:.2f} s | {theirs / switch:.1f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mix", choices=PEERS, action="append", help="default: both")
    parser.add_argument("--layers", type=int, default=workloads.LAYERS)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--ggml-share", type=int, default=4, metavar="N", help="time ggml on one in N of the tensors")
    options = parser.parse_args()

    weights = sum(linear.rows * linear.columns for _, linear in workloads.linear_layers(options.layers))
    print(f"{weights / 1e6:,.0f} million weights, rank {options.rank}, {options.threads} threads\n")
    print("| Weights | Switch | First switch | Restore | Peer | Its time | Lead |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        adapters = [Path(folder, name) for name in ("first", "second")]
        for seed, adapter in enumerate(adapters):
            workloads.make_peft_adapter(adapter, options.rank, options.layers, seed)
        for mix in options.mix or PEERS:
            print(measure(mix, adapters, options), flush=True)


if __name__ == "__main__":
    main()
