"""Time and peak memory of calibrated merges, beside llama-imatrix with llama-quantize on as many tokens.

Linux only. See docs/performance.md.
"""

import argparse
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from .. import workloads
from ..fidelity.texts import write_text
from . import timing
from .adapters import Adapter
from .catalogue import Workload
from .inputs import Inputs
from .models import llama
from .peers import QUANTIZE, Bench
from .session import merge_command
from .timing import CORES, Command

IMATRIX = "llama-imatrix"
MIX, VOCABULARY, CONTEXT = "Q4_K_M", 49152, 512
SAMPLING_SECONDS = 0.1
ROUTES = {
    "peer": f"F16 to {MIX}: `{IMATRIX}` + `{QUANTIZE}`, without merging",
    "f16": f"F16 to {MIX}: `--calibrate FILE`",
    "file": f"{MIX}: `--calibrate FILE`",
    "auto": f"{MIX}: `--calibrate auto`",
}


class Cost(NamedTuple):
    seconds: float
    memory_bytes: int  # the peak of all the command's processes together, without mapped files
    disk_bytes: int  # the peak, with the output


@dataclass(frozen=True)
class Job:
    bench: Bench
    layers: int
    tokens: int
    vocabulary: int

    def measure(self, route: str) -> Cost:
        quantized, original = (llama(mix, self.layers, self.vocabulary) for mix in (MIX, "F16"))
        model, becomes = (original, quantized) if route in ("peer", "f16") else (quantized, None)
        path, scratch = self.bench.inputs.model(model), self.bench.scratch
        text, imatrix = scratch / "text.txt", scratch / "imatrix.gguf"
        timing.clear(scratch)
        write_text(text, held_out=False)
        if route == "peer":
            sizes = ["-c", str(CONTEXT), "--chunks", str(self.tokens // CONTEXT), "-t", str(CORES)]
            commands = [
                [IMATRIX, "-m", path, "-f", text, "-o", imatrix, "--no-ppl", *sizes],
                [QUANTIZE, "--imatrix", imatrix, path, scratch / "quantized.gguf", MIX, str(CORES)],
            ]
        else:
            merge = merge_command(self.bench, Workload(route, model, (Adapter(),), becomes=becomes))
            source = "auto" if route == "auto" else text
            commands = [[*merge, "--calibrate", source, "--calibrate-tokens", str(self.tokens)]]
        timing.warm(path)
        return _watch(commands, scratch)


def _watch(commands: list[Command], folder: Path) -> Cost:
    """Samples, because the kernel's own peak counts a mapped model, and only the largest of several processes."""
    free, memory, disk = shutil.disk_usage(folder).free, 0, 0
    with ThreadPoolExecutor(1) as pool:
        seconds = pool.submit(lambda: sum(timing.run(command).seconds for command in commands))
        while wait([seconds], SAMPLING_SECONDS).not_done:
            memory = max(memory, _memory_of_children())
            disk = max(disk, free - shutil.disk_usage(folder).free)
    return Cost(seconds.result(), memory, disk)


def _memory_of_children() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.calibrated", description=__doc__)
    add = parser.add_argument
    add("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    add("--layers", nargs="+", type=int, default=[workloads.LAYERS], help="each count is a model of its own")
    add("--tokens", type=int, default=4096, help=f"a multiple of {CONTEXT}")
    add("--cache", type=Path, default=timing.ROOT / "build" / "speed", help="where the inputs are kept: 3 GB")
    add("--tiny", action="store_true", help="sizes that only show whether everything runs")
    options = parser.parse_args()
    if options.tiny:
        options.layers, options.tokens = [1], CONTEXT
    if options.tokens <= 0 or options.tokens % CONTEXT:
        parser.error(f"--tokens must be a multiple of {CONTEXT}")
    if "peer" in options.routes and not all(map(shutil.which, (IMATRIX, QUANTIZE))):
        parser.error(f"{IMATRIX} and {QUANTIZE} must be on the PATH; or leave peer out of --routes")
    return options


def main() -> None:
    options = parse_arguments()
    bench = Bench(Inputs(options.cache.resolve()), options.tiny)
    print(f"{options.tokens:,} tokens, on {CORES} cores", file=sys.stderr)
    print("| Route | Layers | Time | Peak memory | Peak disk |\n|---|---|---|---|---|")
    for layers in options.layers:
        job = Job(bench, layers, options.tokens, workloads.VOCABULARY if options.tiny else VOCABULARY)
        for route in options.routes:
            cost = job.measure(route)
            sizes = f"{cost.memory_bytes / 1e6:,.0f} MB | {cost.disk_bytes / 1e9:.1f} GB"
            print(f"| {ROUTES[route]} | {layers} | {cost.seconds:.0f} s | {sizes} |", flush=True)
    shutil.rmtree(bench.scratch)


if __name__ == "__main__":
    main()
