"""The graph on a device whose memory is not the host's, against float64 formulas and the CPU."""

import re

import numpy as np
import pytest

import lorabake
from lorabake import LorabakeError
from support.algorithms import ALGORITHMS, make_case
from support.command import SAMPLE, run, succeed
from support.core import (
    SMALL_FLOAT_TYPES,
    TUNED_BLOCK_TYPES,
    UNEVEN_BLOCK_TYPES,
    merge,
    merge_one,
    tensor,
    values_of,
)
from support.devices import AMPLE
from support.files import kept, lora_pair, normal, read_tensors, write_safetensors
from support.layouts import Placement, Span, Target

# Of the change's norm. TF32 and half precision both keep ten bits of each operand.
TOLERANCE = 2**-10


def relative_error(actual, expected, base):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - base)


def assert_f32_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


def merge_files(folder, shape=(256, 1024), rank=4, **options):
    """The report, and the error of the result."""
    weight, (pair, change) = normal(0, *shape), lora_pair("x", *shape, rank)
    model = write_safetensors(folder / "model.safetensors", {"x.weight": weight})
    adapter = write_safetensors(folder / "adapter.safetensors", pair)
    report = lorabake.apply_lora(model, adapter, folder / "merged.safetensors", overwrite=True, **options)
    return report, relative_error(read_tensors(report.output)["x.weight"].values, weight + change, weight)


@pytest.mark.parametrize("shape", [(48, 40), (32, 8, 3, 3)], ids=str)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_formula_within_the_tolerance(backend, name, shape):
    case, weight = make_case(name, shape, seed=1), normal(0, *shape)
    merged = merge_one(tensor("x.weight", weight), case.named("x"), 0.5, backend=backend)
    assert relative_error(merged.values, case.merged(weight, 0.5), weight) < TOLERANCE


@pytest.mark.parametrize("type_name", ["F32", *SMALL_FLOAT_TYPES, *TUNED_BLOCK_TYPES, *UNEVEN_BLOCK_TYPES])
def test_every_algorithm_on_every_type_is_rounded_as_on_the_cpu(backend, type_name):
    stored = tensor("x.weight", normal(0, 32, 512), type_name)
    base = values_of(stored)
    for name in ALGORITHMS:
        case = make_case(name, base.shape, seed=1)
        change = case.merged(base) - base
        cpu, device = (merge_one(stored, case.named("x"), backend=each, threads=1) for each in ("cpu", backend))
        noises = [np.linalg.norm(each.values - base - change) for each in (cpu, device)]
        assert noises[1] < 1.02 * noises[0] + TOLERANCE * np.linalg.norm(change), name
        assert kept(base, device.values, change) == pytest.approx(kept(base, cpu.values, change), abs=0.01), name


@pytest.mark.parametrize(("up", "down"), [(1e-9, 1e9), (1e8, 1e-8), (1e-6, 1e-6), (1e-15, 1e-15), (1e7, 1e7)])
def test_factors_beyond_the_range_of_half_precision(backend, up, down):
    pair, change = lora_pair("x", 48, 40, rank=32)
    pair = {"x.lora_B.weight": up * pair["x.lora_B.weight"], "x.lora_A.weight": down * pair["x.lora_A.weight"]}
    merged = merge_one(tensor("x.weight", np.zeros((48, 40))), pair, backend=backend)
    assert relative_error(merged.values, up * down * change, 0) < TOLERANCE


@pytest.mark.parametrize("size", [1e-7, 1e7])
@pytest.mark.parametrize("name", ["glora", "oft", "boft", "oft-peft"])
def test_weights_beyond_the_range_of_half_precision(backend, name, size):
    case, weight = make_case(name, (48, 40)), np.float32(size) * normal(0, 48, 40)
    merged = merge_one(tensor("x.weight", weight), case.named("x"), backend=backend)
    assert relative_error(merged.values, case.merged(weight), weight) < TOLERANCE


def test_the_error_of_a_slight_rotation_follows_the_change_and_not_the_weights(backend):
    stored, blocks = tensor("x.weight", normal(0, 48, 40)), {"x.oft_blocks": normal(1, 6, 8, 8, deviation=1e-3)}
    cpu, device = (merge_one(stored, blocks, backend=each).values for each in ("cpu", backend))
    assert relative_error(device, cpu, values_of(stored)) < TOLERANCE


def test_many_threads_with_graphs_of_many_kinds(backend):
    names = ["lora", "loha", "boft", "lokr-whole", "dora-rows", "glora"]
    shape = (160, 2048)
    cases, weight = {f"m{i}": make_case(name, shape) for i, name in enumerate(names)}, normal(0, *shape)
    stored = [tensor(f"{module}.weight", weight) for module in cases]
    adapter = {key: value for module, case in cases.items() for key, value in case.named(module).items()}
    merged = merge(stored, [(adapter, 1)], in_place=True, backend=backend, threads=5)
    for module, case in cases.items():
        assert relative_error(merged[f"{module}.weight"].values, case.merged(weight), weight) < TOLERANCE


@pytest.mark.parametrize("lacking", ["NONE", "MUL_MAT", "GET_ROWS", "CONT", "SCALE", "MUL", "ADD", "SUB"])
def test_an_operation_that_the_device_lacks_runs_on_the_cpu(serve, monkeypatch, lacking):
    # Products in half precision would show if they stayed on the device.
    serve(precision="f16" if lacking == "MUL_MAT" else "f32")
    monkeypatch.setenv("LORABAKE_DEVICE_LACKS", lacking)
    weight = normal(0, 60, 40)
    targets = [Target(["x.weight"], (48, 40), [Placement("a", Span(5, 48))])]
    for name in ALGORITHMS:
        case = make_case(name, (48, 40), seed=1)
        merged = merge([tensor("a", weight)], [(case.named("x"), 1)], targets, backend="rpc", threads=1)["a"]
        assert_f32_close(merged.values[5:53], case.merged(weight[5:53]))


def test_bands_are_cut_to_fit_the_device(serve, tmp_path):
    serve(largest_buffer=200_000, precision="f16")
    report, error = merge_files(tmp_path, backend="rpc")
    assert (report.backend, report.warnings) == ("rpc0", [])
    assert 1e-4 < error < TOLERANCE


@pytest.mark.parametrize(("free_bytes", "largest_buffer"), [(1 << 20, AMPLE), (AMPLE, 1000)])
def test_without_device_memory_the_cpu_takes_over_and_says_so(serve, tmp_path, capfd, free_bytes, largest_buffer):
    serve(free_bytes, largest_buffer, "f16")
    report, error = merge_files(tmp_path, backend="rpc")
    assert report.backend == "cpu"
    assert report.warnings == ["rpc0 has too little free memory, so the CPU did 100% of its work."]
    assert error < 1e-5
    assert capfd.readouterr() == ("", "")


def test_auto_stays_on_the_cpu_even_at_a_high_rank(backend, tmp_path):
    report, error = merge_files(tmp_path, (520, 512), 512, threads=1)
    assert (report.backend, error < 1e-5) == ("cpu", True)


@pytest.mark.parametrize(("name", "factors"), [("lora", 1), ("loha", 2), ("glora", 3), ("dora-rows", 1)])
def test_the_factors_that_all_bands_read_are_uploaded_once(serve, name, factors):
    log, shape = serve(), (256, 4104)
    case, weight = make_case(name, shape), normal(0, *shape)
    (size,) = {np.asarray(each).size * 4 for each in case.named("x").values() if 4104 in np.shape(each)}

    merged = merge_one(tensor("x.weight", weight), case.named("x"), backend="rpc", threads=3)

    assert_f32_close(merged.values, case.merged(weight))
    uploads = re.findall(r"upload (\d+)", log.read_text())
    assert len(uploads) > 4 * factors  # which shows that there were many bands
    assert uploads.count(str(size)) == factors


def test_a_stack_of_experts_in_many_bands(backend):
    weight, up, down = normal(0, 7, 21, 4099), normal(1, 7, 21, 3), normal(2, 7, 3, 4099)
    adapter = {"x.lora_B.weight": up, "x.lora_A.weight": down}
    merged = merge_one(tensor("x.weight", weight), adapter, backend=backend)
    assert relative_error(merged.values, weight + up @ down, weight) < TOLERANCE


def test_a_factor_that_does_not_fit_the_device_whole_is_sent_in_parts(serve):
    serve(largest_buffer=400_000, precision="f16")
    weight, up, down = normal(0, 64, 16, 128), normal(1, 64, 16, 16), normal(2, 64, 16, 128)
    stored, adapter = tensor("x.weight", weight), {"x.lora_B.weight": up, "x.lora_A.weight": down}
    merged = merge_one(stored, adapter, backend="rpc")
    assert 1e-4 < relative_error(merged.values, weight + up @ down, weight) < TOLERANCE


def test_arrays_in_memory(backend, tmp_path):
    weight, (pair, change) = normal(0, 48, 40), lora_pair("x", 48, 40)
    adapter, weights = write_safetensors(tmp_path / "adapter.safetensors", pair), {"x.weight": weight.copy()}
    with lorabake.Switcher(weights, backend=backend) as switcher:
        assert switcher.set(adapter).backend == f"{backend}0"
    assert lorabake.apply_in_place(weights, adapter, backend=backend).backend == f"{backend}0"
    assert relative_error(weights["x.weight"], weight + change, weight) < TOLERANCE


def test_the_command_lists_the_device_and_says_that_it_ran(backend, tmp_path):
    assert f"\n{backend}0 " in succeed("--list-backends").out
    assert f"{backend}0\n" in succeed(*SAMPLE, "-o", tmp_path / "merged.gguf", "--backend", backend.upper()).out
    assert run(*SAMPLE, "-o", tmp_path / "other.gguf", "--backend", f"{backend}99").status == 1


def test_a_backend_without_a_device_is_an_error(tmp_path, monkeypatch):
    monkeypatch.delenv("LORABAKE_RPC_SERVER", raising=False)
    with pytest.raises(LorabakeError, match="there is no rpc device"):
        merge_files(tmp_path, backend="rpc")
    assert not (tmp_path / "merged.safetensors").exists()
