"""Times lorabake beside llama.cpp's tools and a plain copy, as whole processes in one run.

    python benchmarks/speed.py [--cache FOLDER] [--runs N] [main] [float] [sharded]

llama-export-lora and llama-quantize must be on the PATH. Inputs are made once and kept; the page cache is warm.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]

SHARDED_LAYERS = 66  # 8.03 GB in F16


class Measure(NamedTuple):
    seconds: float
    peak_bytes: int


class Bench(NamedTuple):
    cache: Path
    runs: int

    @property
    def scratch(self) -> Path:
        return self.cache / "scratch"

    def input(self, name: str, maker: str, *arguments: object) -> Path:
        """Made in a process of its own: a child's peak memory starts from its parent's."""
        path = self.cache / name
        if not path.exists():
            partial = self.cleared_scratch() / name
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(_make, (maker, partial, *arguments))
            partial.rename(path)
        return path

    def cleared_scratch(self) -> Path:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        os.sync()
        return self.scratch

    def measure(self, *commands: Command, runs: int | None = None) -> Measure:
        """The median time of the commands one after another, and their largest peak."""
        totals = []
        for _ in range(runs or self.runs):
            self.cleared_scratch()
            totals.append([_run(command) for command in commands])
        seconds = statistics.median(sum(step.seconds for step in steps) for steps in totals)
        return Measure(seconds, max(step.peak_bytes for steps in totals for step in steps))

    def copy(self, model: Path) -> Measure:
        """With a flush, since lorabake flushes too."""
        return self.measure(["cp", "-r", model, self.scratch / "copy"], ["sync"])

    def lorabake(self, model: Path, adapter: Path) -> Measure:
        output = self.scratch / f"merged{model.suffix}"
        return self.measure([sys.executable, "-m", "lorabake", "-q", "-m", model, "--lora", adapter, "-o", output])

    def export_lora(self, model: Path) -> Command:
        adapter = self.input("adapter.gguf", "make_gguf_adapter")
        return [
            "llama-export-lora",
            "-m",
            model,
            "--lora",
            adapter,
            "-o",
            self.scratch / "exported.gguf",
            "-t",
            _cores(),
        ]


def _make(maker: str, *arguments: object) -> None:
    import workloads

    getattr(workloads, maker)(*arguments)


def _cores() -> str:
    return str(os.cpu_count())


def _run(command: Command) -> Measure:
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Measure(time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def main_job(bench: Bench) -> tuple[Path, dict[str, Measure]]:
    model = bench.input("1b-Q4_K_M.gguf", "make_model", "Q4_K_M")
    adapter = bench.input("adapter", "make_peft_adapter")
    quantize = ["llama-quantize", bench.scratch / "exported.gguf", bench.scratch / "quantized.gguf", "Q4_K_M", _cores()]
    return model, {
        "cp + sync": bench.copy(model),
        "lorabake": bench.lorabake(model, adapter),
        "llama-export-lora + llama-quantize": bench.measure(bench.export_lora(model), quantize, runs=1),
    }


def float_job(bench: Bench) -> tuple[Path, dict[str, Measure]]:
    model = bench.input("1b-BF16.gguf", "make_model", "BF16")
    adapter = bench.input("adapter", "make_peft_adapter")
    return model, {
        "cp + sync": bench.copy(model),
        "lorabake": bench.lorabake(model, adapter),
        "llama-export-lora": bench.measure(bench.export_lora(model), runs=1),
    }


def sharded_job(bench: Bench) -> tuple[Path, dict[str, Measure]]:
    model = bench.input("4b-F16-shards", "make_sharded_model", SHARDED_LAYERS)
    adapter = bench.input("4b-adapter", "make_peft_adapter", 16, SHARDED_LAYERS)
    once = bench._replace(runs=1)
    return model, {"cp + sync": once.copy(model), "lorabake": once.lorabake(model, adapter)}


JOBS: dict[str, Callable[[Bench], tuple[Path, dict[str, Measure]]]] = {
    "main": main_job,
    "float": float_job,
    "sharded": sharded_job,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / ".cache" / "benchmarks")
    parser.add_argument("--runs", type=int, default=5, help="of lorabake and of the copy; the slow peers run once")
    options = parser.parse_args()
    bench = Bench(options.cache, options.runs)
    print("| Model | Tool | Seconds | Against lorabake | Peak memory |\n|---|---|---|---|---|")
    for job in options.jobs or JOBS:
        model, measures = JOBS[job](bench)
        size = sum(path.stat().st_size for path in (model.iterdir() if model.is_dir() else [model]))
        for tool, (seconds, peak) in measures.items():
            ratio = seconds / measures["lorabake"].seconds
            print(
                f"| {model.stem}, {size / 1e9:.2f} GB | {tool} | {seconds:.2f} | {ratio:.2f}× | {peak / 1e6:.0f} MB |"
            )
    shutil.rmtree(bench.scratch)


if __name__ == "__main__":
    main()
