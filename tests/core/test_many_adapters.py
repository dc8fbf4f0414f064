"""Long chains of adapters give the float64 result, for work that grows with their number and no faster."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from lorabake import _core
from support.algorithms import make_case
from support.core import bind, merge, tensor
from support.files import lora_pair, normal
from support.layouts import Placement, Span, Target

SHAPE = (48, 40)
PARTS = ("q", "k", "v")
FUSED = [
    Target(["qkv.weight"], SHAPE, [Placement(name, Span(0, 16, 16 * index)) for index, name in enumerate(PARTS)]),
    Target(["k.weight"], (16, 40), [Placement("k")]),
]


def fused_chain(algorithms, count):
    """Patches on a fused module that is stored in three tensors, with one on a part alone now and then."""
    expected, adapters = normal(0, *SHAPE).astype(np.float64), []
    for index in range(count):
        module, rows = ("k", slice(16, 32)) if index % 5 == 3 else ("qkv", slice(None))
        case = make_case(algorithms[index % len(algorithms)], expected[rows].shape, seed=index)
        adapters.append((case.named(module), 0.5))
        expected[rows] = case.merged(expected[rows], 0.5)
    return adapters, expected


def parts():
    return [tensor(name, values) for name, values in zip(PARTS, np.split(normal(0, *SHAPE), 3), strict=True)]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "algorithms",
    [["dora-channels"], ["dora-rows"], ["oft"], ["glora", "ia3-rows"], ["dora-channels", "lora", "boft", "dora-rows"]],
    ids="+".join,
)
def test_forty_patches_that_read_the_weights_of_a_fused_module(algorithms, in_place):
    adapters, expected = fused_chain(algorithms, 40)
    merged = merge(parts(), adapters, FUSED, in_place=in_place)
    np.testing.assert_allclose(np.vstack([merged[name].values for name in PARTS]), expected, rtol=0, atol=2e-6)


def test_forty_rotations_whose_blocks_cut_each_other_and_the_bands():
    base = normal(0, 840, 520)
    expected, adapters = base.astype(np.float64), []
    for index in range(40):
        size = (3, 5, 7, 8)[index % 4]
        blocks = normal(index, len(base) // size, size, size, deviation=0.1)
        skew, identity = (blocks - blocks.swapaxes(1, 2)).astype(np.float64), np.eye(size)
        rotations = (identity + skew) @ np.linalg.inv(identity - skew)
        expected = (rotations.swapaxes(1, 2) @ expected.reshape(len(blocks), size, -1)).reshape(base.shape)
        adapters.append(({"x.oft_blocks": blocks}, 1.0))
    np.testing.assert_allclose(
        merge([tensor("x.weight", base)], adapters)["x.weight"].values, expected, rtol=0, atol=2e-6
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's count of the bytes read")
def test_each_further_dora_reads_as_much_of_the_base_as_the_last(tmp_path):
    (tmp_path / "base").write_bytes(normal(0, *SHAPE).tobytes())
    source = _core.Source.file(str(tmp_path / "base"))
    stored = [_core.Tensor(name, "F32", (16, 40), source, index * 16 * 40 * 4) for index, name in enumerate(PARTS)]

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    def cost(count):
        model = bind(stored, fused_chain(["dora-channels"], count)[0], FUSED)
        before = bytes_read()
        model.run([_core.Task("model", name) for name in PARTS], threads=1)
        return bytes_read() - before

    assert 20 * source.size < cost(20)
    assert cost(80) < 4.5 * cost(20)


@pytest.mark.parametrize("count", [16, 17, 60])
def test_each_of_many_adapters_is_measured_by_itself(count):
    """The finished tensor lacks a light one, and has another twice."""
    base, shape = normal(0, 96, 160), (96, 160)
    pairs = [lora_pair("x", *shape, seed=seed, deviation=0.005 if seed == 2 else 0.02) for seed in range(count)]
    model = bind([tensor("x.weight", base)], [(factors, 1.0) for factors, _ in pairs])
    whole = base + sum(change for _, change in pairs)
    for odd, factor in ((2, 0), (5, 2)):
        finished = tensor("x.weight", whole + (factor - 1) * pairs[odd][1])
        shares = [share.kept for share in model.run([_core.Task("model", "x.weight", compare=finished)]).adapters]
        assert shares[odd] == pytest.approx(factor, abs=0.01)
        assert np.median(shares) == pytest.approx(1, abs=0.01)
