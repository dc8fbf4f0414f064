"""A user's program, for `mypy --strict` to check against the installed package. It is never run.

Each `type: ignore` marks a mistake that mypy must see: under --strict, one that silences nothing is an error.
"""

from pathlib import Path

from typing_extensions import assert_type

import lorabake


def show(progress: lorabake.Progress) -> None:
    assert_type(progress.done, int)


adapters = [lorabake.Adapter("ink.safetensors", 0.8), lorabake.Adapter(Path("turbo"))]
try:
    report = lorabake.apply_lora("base.gguf", adapters, Path("merged.gguf"), progress=show)
    assert_type(report, lorabake.Report)
    assert_type(report.adapters[0].kept, float | None)
except lorabake.LorabakeError as error:
    assert_type(error.message, str)
    if error.code == "no_such_code":  # type: ignore[comparison-overlap]
        raise

assert_type(lorabake.__version__, str)
assert_type(lorabake.verify("base.gguf", "adapter", "merged.gguf"), lorabake.Verification)

weights = {"layer.weight": lorabake.Blocks(bytearray(18), "Q4_0", (1, 32))}
assert_type(lorabake.apply_in_place(weights, "adapter"), lorabake.Report)
with lorabake.Switcher(weights) as switcher:
    assert_type(switcher.set(adapters), lorabake.Report)

lorabake.apply_lora("base.gguf", "adapter", rounding="up")  # type: ignore[arg-type]
misspelt = lorabake.apply_loras  # type: ignore[attr-defined]
