"""Times whole processes."""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
ROOT = Path(__file__).parents[2]


class Measure(NamedTuple):
    seconds: float
    peak_bytes: int
    note: str = ""  # how it differs from a plain run on the whole workload

    def then(self, other: "Measure") -> "Measure":
        note = "; ".join(dict.fromkeys(filter(None, (self.note, other.note))))
        return Measure(self.seconds + other.seconds, max(self.peak_bytes, other.peak_bytes), note)


def median(measures: Iterable[Measure]) -> Measure:
    seconds, peaks, _ = zip(*measures, strict=True)
    return Measure(statistics.median(seconds), max(peaks))


def _environment() -> dict[str, str]:
    """Every tool gets all cores and its best kernels, and Python its compiled files, as after an installation."""
    hindrances = ("OPENBLAS_CORETYPE", "PYTHONDONTWRITEBYTECODE")
    threads = {f"{library}_NUM_THREADS": str(CORES) for library in ("OMP", "MKL", "OPENBLAS")}
    return {name: value for name, value in os.environ.items() if name not in hindrances} | threads


def run_for_output(command: Command) -> tuple[Measure, str]:
    launcher = [sys.executable, "-S", "-I", Path(__file__).with_name("launch.py")]
    result = subprocess.run(
        [*launcher, *command], capture_output=True, text=True, errors="replace", cwd=ROOT, env=_environment()
    )
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
    *output, seconds, peak = result.stdout.rsplit(maxsplit=2)
    return Measure(float(seconds), int(peak)), "".join(output)


def run(command: Command) -> Measure:
    return run_for_output(command)[0]


def module(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", name, *map(str, arguments)]


def clear(folder: Path) -> None:
    """Leaves no write of an earlier run for the next to wait for."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.sync()


def files_of(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def size_of(*paths: Path) -> int:
    return sum(file.stat().st_size for path in paths for file in files_of(path))


def warm(*paths: Path) -> None:
    """Brings the files into the page cache."""
    buffer = bytearray(1 << 22)
    for file in (file for path in paths for file in files_of(path)):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass
