"""Runs one workload: lorabake and the copy in turn, then the peers."""

import platform
import re
import sys
from pathlib import Path
from typing import Any

from lorabake import _core

from . import floor, timing
from .catalogue import Workload
from .peers import Bench
from .results import Row
from .timing import Command

START_UP_RUNS = 15


def describe_machine(tiny: bool) -> dict[str, Any]:
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return {
        "processor": name[1] if name else platform.machine(),
        "cores": timing.CORES,
        "kernels": _core.kernel_sets()[0],
        "multiply_adds": floor.product_rates(tiny),
    }


def input_paths(bench: Bench, workload: Workload) -> list[Path]:
    """The model, and then the adapters."""
    adapters = [bench.inputs.adapter(workload.model, adapter) for adapter in workload.adapters]
    return [bench.inputs.model(workload.model), *adapters]


def merge_command(bench: Bench, workload: Workload) -> Command:
    model, *adapters = input_paths(bench, workload)
    arguments = ["-q", "-m", model, "--lora", ",".join(map(str, adapters))]
    if workload.becomes:
        arguments += ["--type", "Q4_K_M"]
    return timing.module("lorabake", *arguments, "-o", bench.scratch / f"merged{model.suffix}")


def measure(bench: Bench, workload: Workload, peak: float, runs: int | None) -> Row:
    model, *adapters = input_paths(bench, workload)
    command = merge_command(bench, workload)
    timing.clear(bench.scratch)
    timing.warm(model, *adapters)
    timing.run([*command, "--dry-run"])  # compiles Python's files
    merges, copies = [], []
    for _ in range(runs or workload.runs):
        timing.clear(bench.scratch)
        merges.append(timing.run(command))
        timing.clear(bench.scratch)
        copies.append(timing.run(["cp", "-r", model, bench.scratch / "copy"]).then(timing.run(["sync"])))
    timing.clear(bench.scratch)
    return Row(
        title=workload.title,
        model_bytes=timing.size_of(model),
        adapter_bytes=timing.size_of(*adapters),
        lorabake=timing.median(merges),
        copy=timing.median(copies),
        product_seconds=floor.product_seconds(workload, peak),
        encoder_seconds=floor.encoder_seconds(workload),
        runs=[(merge.seconds, copy.seconds) for merge, copy in zip(merges, copies, strict=True)],
    )


def measure_start_up(bench: Bench, with_tokenizer: Workload, runs: int | None) -> dict[str, float]:
    commands = {
        "numpy": [sys.executable, "-c", "import numpy"],
        "version": timing.module("lorabake", "--version"),
        "dry_run": [*merge_command(bench, with_tokenizer), "--dry-run"],
    }
    timing.clear(bench.scratch)
    _first, *turns = ([timing.run(each) for each in commands.values()] for _ in range(1 + (runs or START_UP_RUNS)))
    by_command = zip(*turns, strict=True)
    return {name: timing.median(measures).seconds for name, measures in zip(commands, by_command, strict=True)}
