"""Times how long the command takes to end after Ctrl-C, in the longest steps that a run has.

The model is a single F16 tensor of 512 MiB, so that no step ends soon by reaching the next tensor. The time is from the
signal to the end of the process, with the removal of the unfinished output. The CPU time in that span is shown too,
since other work on the machine stretches the wait but not that. It needs Linux and 1.6 GB of disk.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from workloads import normal

SIDE = 16384
MODULE = "double_blocks.0.img_attn.proj"
DELAYS = (0.05, 0.4, 1.0)  # in seconds of CPU time, from the first progress event


class Case(NamedTuple):
    title: str
    adapter: str
    options: tuple[str, ...] = ()
    waits_for_last_tensor: bool = False


CASES = (
    Case("LoRA", "lora"),
    Case("Quantizing with ggml", "lora", ("--type", "q4_K", "--rounding", "nearest")),
    Case("Building ggml's IQ2_S table", "lora", ("--type", "iq2_s")),
    Case("DoRA's norm pass", "dora"),
    Case("OFT, inverting blocks of 1024", "oft"),
    Case("BOFT, with 1 GiB of change held whole", "boft"),
    Case("Loading and hashing a 512 MiB adapter", "difference"),
    Case("The final flush", "lora", waits_for_last_tensor=True),
)


def write_inputs(folder: Path) -> None:
    weights = np.resize(normal(0, 1_000_003).astype(np.float16), (SIDE, SIDE))
    lora = {"lora_down.weight": normal(1, 128, SIDE), "lora_up.weight": normal(2, SIDE, 128)}
    adapters = {
        "lora": lora,
        "dora": lora | {"dora_scale": np.ones((SIDE, 1), np.float32)},
        "oft": {"oft_blocks": normal(3, SIDE // 1024, 1024, 1024).astype(np.float16)},
        "boft": {"oft_blocks": normal(4, 6, SIDE // 32, 32, 32)},
        "difference": {"diff": weights},
    }
    save_file({f"{MODULE}.weight": weights}, folder / "model.safetensors")
    for name, tensors in adapters.items():
        save_file({f"{MODULE}.{role}": values for role, values in tensors.items()}, folder / f"{name}.safetensors")


def cpu_seconds(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def has_ended(process: subprocess.Popen, flags: int = 0) -> bool:
    """Leaves it in /proc."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | flags) is not None


def seconds_to_stop(folder: Path, case: Case, delay: float) -> tuple[float, float] | None:
    """By the clock, and of CPU time. None if the run was over before the signal."""
    output = folder / "merged.gguf"
    inputs = ["-m", folder / "model.safetensors", "--lora", folder / f"{case.adapter}.safetensors"]
    command = [sys.executable, "-m", "lorabake", *inputs, "-o", output, "--events", *case.options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        for event in map(json.loads, process.stdout):
            if event["event"] != "progress":
                raise RuntimeError(event)
            if event["done"] == event["total"] or not case.waits_for_last_tensor:
                break
        due = cpu_seconds(process) + delay
        while cpu_seconds(process) < due and not has_ended(process, os.WNOHANG):
            time.sleep(0.01)
        start, cpu_start = time.perf_counter(), cpu_seconds(process)
        os.kill(process.pid, signal.SIGINT)
        has_ended(process)
        seconds = time.perf_counter() - start, cpu_seconds(process) - cpu_start
    if output.exists():
        output.unlink()
        return None
    if process.returncode != 130 or any(folder.glob(".lorabake-*")):
        raise RuntimeError(f"{case.title}: status {process.returncode}, or a leftover")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="on the disk to be measured")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # if we ignored it, so would the command
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        write_inputs(Path(name))
        print("| Step | Signals | Longest wait | Most CPU time |\n|---|---|---|---|")
        for case in CASES:
            delays = (0.0, 0.0) if case.waits_for_last_tensor else DELAYS
            times = [seconds for delay in delays if (seconds := seconds_to_stop(Path(name), case, delay))]
            longest = " | ".join(f"{max(column):.2f} s" for column in zip(*times, strict=True))
            print(f"| {case.title} | {len(times)} | {longest} |", flush=True)


if __name__ == "__main__":
    main()
