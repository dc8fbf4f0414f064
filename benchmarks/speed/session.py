"""Runs one workload: lorabake and the copy in turn, then the peers."""

import json
import platform
import re
import sys
import zlib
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


def _files(bench: Bench, workload: Workload) -> list[str | Path]:
    """The arguments that name the inputs and, last, the output."""
    model, *adapters = input_paths(bench, workload)
    return ["-m", model, "--lora", ",".join(map(str, adapters)), "-o", bench.scratch / f"merged{model.suffix}"]


def merge_command(bench: Bench, workload: Workload) -> Command:
    conversion = ["--type", "Q4_K_M"] if workload.becomes else []
    return timing.module("lorabake", "-q", *conversion, *_files(bench, workload))


def _kept(bench: Bench, workload: Workload) -> float:
    """The least share of an adapter in the output. `verify` fails if one is lost or doubled."""
    report = json.loads(
        timing.run_for_output(timing.module("lorabake", "verify", "--json", *_files(bench, workload)))[1]
    )
    return min(adapter["kept"] for adapter in report["adapters"])


def _checksum(output: Path) -> int:
    checksum = 0
    for file in sorted(timing.files_of(output)):
        with file.open("rb") as stream:
            while piece := stream.read(1 << 22):
                checksum = zlib.crc32(piece, checksum)
    return checksum


def measure(bench: Bench, workload: Workload, peak: float, runs: int | None) -> Row:
    model, *adapters = input_paths(bench, workload)
    command = merge_command(bench, workload)
    timing.clear(bench.scratch)
    timing.warm(model, *adapters)
    timing.run([*command, "--dry-run"])  # compiles Python's files
    merges, copies, kept_by_checksum = [], [], {}
    for _ in range(runs or workload.runs):
        timing.clear(bench.scratch)
        merges.append(timing.run(command))
        if (checksum := _checksum(Path(command[-1]))) not in kept_by_checksum:
            kept_by_checksum[checksum] = _kept(bench, workload)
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
        kept=min(kept_by_checksum.values()),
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
