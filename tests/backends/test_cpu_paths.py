"""The CPU's code that only a hook selects: the plain ggml graph, and the lesser instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lorabake import _core
from support.core import CODEC_TYPES, awkward_case, exact_case, merge_one, values_of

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
    monkeypatch.setenv("LORABAKE_FORCE_F32", "1")
    stored, adapter, _ = exact_case(type_name, rank)
    tuned = merge_one(stored, adapter, rounding=rounding)
    monkeypatch.setenv("LORABAKE_FORCE_GRAPH", "1")
    assert merge_one(stored, adapter, rounding=rounding).data == tuned.data


@pytest.mark.parametrize("rank", [3, 33, 130, 300])
def test_integers_move_few_quants_from_where_f32_puts_them(rank, monkeypatch):
    """With the same random numbers, a quant differs with a probability of the error in steps."""
    stored, adapter, change = awkward_case("Q4_0", rank)
    in_integers = merge_one(stored, adapter, rounding="stochastic").values
    monkeypatch.setenv("LORABAKE_FORCE_F32", "1")
    difference = in_integers - merge_one(stored, adapter, rounding="stochastic").values
    step = np.abs(values_of(stored)).max() / 8
    assert np.abs(change).mean() > step / 4
    assert np.mean(np.abs(difference) > step / 4) < 0.002


def test_the_graph_passes_the_tests_of_the_tuned_path():
    rerun([CORE_TESTS / "test_algorithms.py", CORE_TESTS / "test_kernels.py"], LORABAKE_FORCE_GRAPH="1")


@pytest.mark.parametrize("name", _core.kernel_sets()[1:])
def test_the_other_instruction_sets(name):
    against_the_graph = f"{__file__}::{test_the_tuned_path_rounds_as_the_graph_does.__name__}"
    files = [
        CORE_TESTS / f"test_{each}.py" for each in ("kernels", "products", "rounding", "feedback", "memory_routes")
    ]
    against_f32 = f"{__file__}::{test_integers_move_few_quants_from_where_f32_puts_them.__name__}"
    # The emulated kernel computes pairs of 16-bit integers in plain C++.
    against_one_lane = f"{Path(__file__).with_name('test_fused_kernel.py')}::test_the_kernel_rounds_as_the_cpu_does"
    rerun([*files, against_the_graph, against_f32, against_one_lane], LORABAKE_KERNELS=name)
