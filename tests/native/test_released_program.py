"""A program that was written for 0.1.0, and is compiled against that release's headers, passes on this library."""

import re

from support.native import ROOT, run

RELEASED = ROOT / "tests" / "compatibility" / "v0.1.0"


def test_the_program_passes(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(build.program("released"))
    assert (tmp_path / "merged.safetensors").exists()


def test_the_program_calls_every_function(build):
    declared = re.findall(r"^LORABAKE_API .*?(lorabake_\w+)\(", (RELEASED / "lorabake.h").read_text(), re.MULTILINE)
    called = re.findall(r"lorabake_\w+", run("nm", "--dynamic", "--undefined-only", build.program("released")))
    assert sorted(called) == sorted(declared)
