"""Runs the command in this process, and knows where the sample lies."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from lorabake.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLE_MODEL = EXAMPLES / "sample" / "model.gguf"
SAMPLE_ADAPTER = EXAMPLES / "sample" / "adapter"
SAMPLE = ("-m", SAMPLE_MODEL, "--lora", SAMPLE_ADAPTER)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments, terminal=False, encoding="utf-8"):
    streams = [io.TextIOWrapper(io.BytesIO(), encoding, newline="", write_through=True) for _ in range(2)]
    for stream in streams:
        stream.isatty = lambda: terminal
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, *(stream.buffer.getvalue().decode(encoding) for stream in streams))


def succeed(*arguments, **options):
    outcome = run(*arguments, **options)
    assert outcome.status == 0, outcome.err
    return outcome
