"""Times merges on a GPU, and prints Markdown tables: `python -m benchmarks.gpu [resident] [files]`.

A kernel's time is the device's own, from PyTorch's profiler. A call's time is the wall clock's, host work included.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from benchmarks.workloads import encoded, factors
from safetensors.numpy import save_file

import lorabake

TYPES = ("BF16", "F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K")
RANKS = (16, 64, 128)
FILE_JOBS = (("LoRA", 16), ("LoRA", 128), ("LoHa", 64), ("LoHa", 512))
RUNS = 5


def print_table(header: str, rows: Iterable[Iterable[object]]) -> None:
    print(f"\n| {header} |\n|{'---|' * len(header.split('|'))}")
    for row in rows:
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def write_adapter(path: Path, algorithm: str, rank: int, shape: tuple[int, int], tensors: int) -> Path:
    down, up = factors(*shape, rank, 0)
    if algorithm == "LoRA":
        own = {"lora_A.weight": down, "lora_B.weight": up}
    else:  # the second product is about 1 in size
        other_down, other_up = factors(*shape, rank, 1)
        own = {"hada_w1_b": down, "hada_w1_a": up, "hada_w2_b": 100 * other_down, "hada_w2_a": 200 * other_up}
    save_file({f"m{i}.{suffix}": values for i in range(tensors) for suffix, values in own.items()}, path)
    return path


def wall_seconds(work: Callable[[], object], runs: int = RUNS) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def device_ms(torch: Any, work: Callable[[], object], kernel: str = "") -> float:
    """The mean time of the kernels and copies whose names hold `kernel`."""
    work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(RUNS):
            work()
        torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    return sum(each.time_range.elapsed_us() for each in events if kernel in each.name) / RUNS / 1000


def resident_row(torch: Any, folder: Path, shape: tuple[int, int], type_name: str, rank: int) -> list[object]:
    data = torch.from_numpy(encoded(*shape, type_name)).cuda()
    adapter = write_adapter(folder / f"{type_name}-{rank}.safetensors", "LoRA", rank, shape, 1)
    strengths = cycle([0.9, 1.0])  # a Switcher would see that the same one needs no work
    with lorabake.Switcher({"m0.weight": lorabake.Blocks(data, type_name, shape)}) as switcher:

        def switch() -> lorabake.Report:
            return switcher.set(adapter, strength=next(strengths))

        report = switch()
        kernel, call = device_ms(torch, switch, "lorabake_merge"), 1000 * wall_seconds(switch)
    copy = device_ms(torch, partial(torch.empty_like(data).copy_, data))
    peer: object = ""
    if type_name in ("BF16", "F16"):
        weight = data.view(torch.bfloat16 if type_name == "BF16" else torch.float16)
        down, up = (torch.from_numpy(factor).cuda() for factor in factors(*shape, rank, 0))
        peer = device_ms(torch, lambda: torch.addmm(weight.float(), up, down).to(weight.dtype))
    return [type_name, rank, report.backend, kernel, copy, peer, call, report.adapters[0].kept]


def time_resident(folder: Path, shape: tuple[int, int]) -> None:
    import torch

    print(f"\n{shape[0]} by {shape[1]} weights on {torch.cuda.get_device_name()}, in ms")
    rows = (resident_row(torch, folder, shape, *job) for job in product(TYPES, RANKS))
    print_table("Type | Rank | Route | Kernel | Device copy | PyTorch addmm and cast | Switcher.set | Kept", rows)


def write_model(path: Path, shape: tuple[int, int], tensors: int) -> Path:
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    blocks: np.ndarray = encoded(*shape, "Q4_K")
    for i in range(tensors):
        writer.add_tensor(f"m{i}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def time_files(folder: Path, shape: tuple[int, int], tensors: int, backend: str) -> None:
    model = write_model(folder / "model.gguf", shape, tensors)

    def row(algorithm: str, rank: int) -> list[object]:
        adapter = write_adapter(folder / "adapter.safetensors", algorithm, rank, shape, tensors)
        merge = partial(lorabake.apply_lora, model, adapter, folder / "merged.gguf", overwrite=True)
        cpu, device = (wall_seconds(partial(merge, backend=each), runs=1) for each in ("cpu", backend))
        return [algorithm, rank, cpu, device]

    print(f"\nA Q4_K file of {tensors} tensors, {shape[0]} by {shape[1]}, in seconds")
    print_table(f"Adapter | Rank | cpu | {backend}", (row(*job) for job in FILE_JOBS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["resident", "files"], help="resident, files or both")
    parser.add_argument("--backend", default="cuda", help="for the files")
    parser.add_argument("--shape", type=int, nargs=2, default=[14336, 4096], metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--tensors", type=int, default=8, help="in the file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "resident" in options.tables:
            time_resident(Path(folder), tuple(options.shape))
        if "files" in options.tables:
            time_files(Path(folder), tuple(options.shape), options.tensors, options.backend)


if __name__ == "__main__":
    main()
