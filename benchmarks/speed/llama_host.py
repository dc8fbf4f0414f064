"""Tokens a second in examples/llama_host, with no adapter, a baked one and llama.cpp's live one.

See docs/performance.md.
"""

import argparse
import re
import statistics
import subprocess
from pathlib import Path

from .. import workloads
from . import timing
from .adapters import Adapter
from .calibrated import MIX, VOCABULARY
from .inputs import Inputs
from .models import llama

PROMPT = "Once upon a time"
TURN = re.compile(rb"== .*: switched in (\S+) s, (\S+) tokens/s\n((?s:.*?))\n(?=== |\Z)")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.llama_host", description=__doc__)
    add = parser.add_argument
    add("program", type=Path, help="the built example")
    add("--tokens", type=int, default=32, help="in each turn")
    add("--turns", type=int, default=21)
    add("--cache", type=Path, default=timing.ROOT / "build" / "speed", help="where the inputs are kept")
    options = parser.parse_args()
    inputs, described = Inputs(options.cache.resolve()), llama(MIX, workloads.LAYERS, VOCABULARY)
    model, adapter = inputs.model(described), inputs.gguf_adapter(described, Adapter())

    # Each switch to `none` follows a baked adapter, and so restores the weights.
    choices = {"Baked": str(adapter), "None": "none", "Live": f"live={adapter}"}
    command = [
        options.program,
        model,
        PROMPT,
        str(options.tokens),
        "none",
        *[*choices.values()] * options.turns,
    ]
    first, *turns = TURN.findall(subprocess.run(command, capture_output=True, check=True).stdout)
    columns = {title: list(zip(*turns[i :: len(choices)], strict=True)) for i, title in enumerate(choices)}
    if set(columns["None"][2]) != {first[2]} or first[2] in columns["Baked"][2]:
        raise RuntimeError("The adapter did not change the text, or switching back did not restore it.")
    print("| Adapter | Tokens a second | Against none, turn by turn | Switch |\n|---|---|---|---|")
    for title, (switches, rates, _) in columns.items():
        ratios = [float(rate) / float(plain) for rate, plain in zip(rates, columns["None"][1], strict=True)]
        rate, switch = (statistics.median(map(float, each)) for each in (rates, switches))
        print(f"| {title} | {rate:.1f} | {statistics.median(ratios):.3f} | {switch:.2f} s |")


if __name__ == "__main__":
    main()
