"""The tuned kernels against the plain graph and against float64, at awkward shapes and ranks."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lorabake import _core
from support.core import SMALL_FLOAT_TYPES, TUNED_BLOCK_TYPES, UNEVEN_BLOCK_TYPES, merge_one, tensor, values_of
from support.files import SAFETENSORS_TYPES, kept, lora_pair, normal

TYPES = ["F32", *SMALL_FLOAT_TYPES, *TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES]


def awkward_case(type_name, rank):
    """Neither rows nor columns fill their last tile, panel or register."""
    columns = {1: 299, 32: 352, 64: 320, 256: 768}[_core.types()[type_name].block_weights]
    pair, change = lora_pair("x", 37, columns, rank, deviation=0.07 / rank**0.25)
    return tensor("x.weight", normal(0, 37, columns), type_name), pair | {"x.alpha": 1.5 * rank}, 1.5 * change


@pytest.mark.parametrize("rank", [1, 3, 130])
@pytest.mark.parametrize("type_name", TYPES)
def test_nearest_is_the_cast_or_ggmls_quantization_of_the_sum(type_name, rank, monkeypatch):
    stored, adapter, change = awkward_case(type_name, rank)
    for is_graph in "01":
        monkeypatch.setenv("LORABAKE_FORCE_GRAPH", is_graph)
        summed = merge_one(stored, adapter, type_name="F32").values
        np.testing.assert_allclose(summed, values_of(stored) + change, rtol=0, atol=5e-8)
        merged = merge_one(stored, adapter, rounding="nearest").values
        np.testing.assert_array_equal(merged, values_of(tensor("", summed, type_name)))


@pytest.mark.parametrize("rounding", ["stochastic", "auto"])
@pytest.mark.parametrize("rank", [1, 3, 130])
@pytest.mark.parametrize("type_name", TYPES)
def test_the_tuned_path_rounds_as_the_graph_does(type_name, rank, rounding, monkeypatch):
    stored, adapter, _ = awkward_case(type_name, rank)
    # Sums of multiples of 2^-18 are exact in any order. A last bit can send a block to another grid.
    down, up = (np.round(adapter[f"x.lora_{half}.weight"] * 512) / 512 for half in "AB")
    adapter |= {"x.lora_A.weight": down, "x.lora_B.weight": up}
    change = 1.5 * up.astype(np.float64) @ down
    base = values_of(stored)
    tuned = merge_one(stored, adapter, rounding=rounding)
    monkeypatch.setenv("LORABAKE_FORCE_GRAPH", "1")
    graph = merge_one(stored, adapter, rounding=rounding)

    assert tuned.data == graph.data
    assert kept(base, tuned.values, change) == pytest.approx(1, abs=0.06)
    assert tuned.result.share.kept == pytest.approx(kept(base, tuned.values, change), abs=1e-4)
    noise = np.linalg.norm(tuned.values - base - change) / np.linalg.norm(base)
    assert tuned.result.noise == pytest.approx(noise, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("type_name", SMALL_FLOAT_TYPES)
def test_every_float_code_is_read_and_every_tie_rounds_to_even(type_name):
    dtype = np.dtype(SAFETENSORS_TYPES[type_name])
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = codes.astype(np.float32)
    stored = _core.Tensor("x", type_name, codes.shape, _core.Source.memory(codes.tobytes()))
    np.testing.assert_array_equal(
        np.frombuffer(stored.read_f32(), np.float32)[np.isfinite(values)], values[np.isfinite(values)]
    )

    finite = np.unique(values[np.isfinite(values)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    wanted = np.concatenate([finite, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    merged = merge_one(tensor("x", np.zeros_like(wanted), type_name), {"x.diff": wanted}, rounding="nearest")
    np.testing.assert_array_equal(merged.values, wanted.astype(dtype).astype(np.float64))


@pytest.mark.parametrize("name", _core.kernel_sets()[1:])
def test_the_other_instruction_sets(name):
    """The set is chosen once in a process, so each gets its own."""
    files = [__file__, Path(__file__).with_name("test_rounding.py")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        "not instruction_sets",
        *files,
    ]
    done = subprocess.run(command, env=os.environ | {"LORABAKE_KERNELS": name}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
