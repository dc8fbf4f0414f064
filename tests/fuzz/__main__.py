"""Runs one target under atheris: `python -m fuzz TARGET [libFuzzer's arguments]`, with tests/ on the path."""

import importlib
import pkgutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import atheris

from fuzz import TARGETS

if sys.argv[1:2] == [] or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m fuzz {{{','.join(TARGETS)}}} [libFuzzer's arguments]")

with atheris.instrument_imports(include=["lorabake", "fuzz"]):
    import lorabake
    from fuzz.choices import Choices

    for module in pkgutil.walk_packages(lorabake.__path__, "lorabake."):
        if not module.name.startswith("lorabake.__main__"):
            importlib.import_module(module.name)
    target = importlib.import_module(f"fuzz.{sys.argv[1]}")

outcomes = Counter()


def attempt(data):
    with tempfile.TemporaryDirectory() as folder:
        outcomes[target.attempt(Choices(data), Path(folder))] += 1
    # libFuzzer ends the process without running Python's exit handlers.
    if outcomes.total() % 2000 == 0:
        print("outcomes:", dict(outcomes.most_common()), file=sys.stderr)


atheris.Setup([sys.argv[0], "-max_len=512", "-len_control=0", "-timeout=30", *sys.argv[2:]], attempt)
atheris.Fuzz()
