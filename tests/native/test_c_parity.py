"""The merges that the other tests ask of Python, repeated by the native command: see tests/support/parity.py."""

import json
import sys
from collections import Counter

from support.native import ROOT, SAME_ARITHMETIC, run


def test_c_and_python_write_the_same_tensors_or_refuse_with_the_same_code(build, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    log, folders = tmp_path / "log", [f"tests/{name}" for name in ("families", "adapters", "merge")]
    settings = {"PARITY_COMMAND": str(build.program("lorabake-merge")), "PARITY_LOG": str(log), **SAME_ARITHMETIC}
    run(sys.executable, "-m", "pytest", "-q", "-n", "auto", "-p", "support.parity", *folders, **settings)
    outcomes = Counter(json.loads(line)["outcome"] for line in log.read_text().splitlines())
    assert outcomes["same"] > 700
    assert outcomes["refused"] > 350
