"""The CPU's code that only a hook selects: the plain ggml graph, and the lesser instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lorabake import _core
from support.core import CODEC_TYPES, exact_case, merge_one

CORE_TESTS = Path(__file__).parents[1] / "core"


def rerun(tests, **environment):
    """Runs tests in a process of their own, since the instruction set is chosen once in each."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--backends", *tests]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("rounding", ["stochastic", "auto"])
@pytest.mark.parametrize("rank", [1, 3, 130])
@pytest.mark.parametrize("type_name", CODEC_TYPES)
def test_the_tuned_path_rounds_as_the_graph_does(type_name, rank, rounding, monkeypatch):
    """The sums are exact, since a last bit can give a block other scales."""
    stored, adapter, _ = exact_case(type_name, rank)
    tuned = merge_one(stored, adapter, rounding=rounding)
    monkeypatch.setenv("LORABAKE_FORCE_GRAPH", "1")
    assert merge_one(stored, adapter, rounding=rounding).data == tuned.data


def test_the_graph_passes_the_tests_of_the_tuned_path():
    rerun([CORE_TESTS / "test_algorithms.py", CORE_TESTS / "test_kernels.py"], LORABAKE_FORCE_GRAPH="1")


@pytest.mark.parametrize("name", _core.kernel_sets()[1:])
def test_the_other_instruction_sets(name):
    against_the_graph = f"{__file__}::{test_the_tuned_path_rounds_as_the_graph_does.__name__}"
    files = [CORE_TESTS / f"test_{each}.py" for each in ("kernels", "rounding", "feedback")]
    rerun([*files, against_the_graph], LORABAKE_KERNELS=name)
