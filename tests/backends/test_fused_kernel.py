"""The fused kernel, on the host and on a GPU, against the CPU's pipeline and float64."""

import numpy as np
import pytest

from lorabake import LorabakeError, _core
from support.algorithms import ALGORITHMS, make_case
from support.core import bind, decode, merge, merge_one, tensor, values_of
from support.files import kept, lora_pair, normal
from support.layouts import Placement, Span, Target

FLOAT_TYPES = ["F32", "F16", "BF16"]
BLOCK_TYPES = ["Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TYPES = FLOAT_TYPES + BLOCK_TYPES


def memory_of(buffer):
    return _core.CudaMemory(buffer.data_ptr(), buffer.nbytes, _core.CudaStream(), buffer)


def merge_on_device(
    cuda, stored, adapters, targets=None, *, source="in place", misalignment=0, backend="auto", **options
):
    """The result's bytes, and the run. The source is "in place", "device" or "host"."""
    data = stored.read()
    destination = cuda.upload(data if source == "in place" else b"\xff" * len(data), misalignment)
    pristine = cuda.upload(data) if source == "device" else destination
    if source != "host":
        stored = _core.Tensor(stored.name, stored.type, stored.shape, memory_of(pristine).source("device"))
    task = _core.Task("model", stored.name, sink=memory_of(destination).sink())
    model = bind([stored], adapters, targets)
    result = model.run([task], backend=_core.choose_backend(backend), threads=2, **options)
    assert source != "device" or cuda.download(pristine) == data
    return cuda.download(destination), result


def assert_rounded_alike(data, cpu, stored, change):
    """The same rules and random numbers; a last bit of f32 may still tip a weight, or with a scale a whole block."""
    base, values = values_of(stored), decode(data, stored.type, stored.shape)
    assert np.mean(np.abs(values - cpu.values) < 1e-7) > 0.97
    assert kept(base, values, change) == pytest.approx(kept(base, cpu.values, change), abs=0.01)
    noises = [np.linalg.norm(each - base - change) for each in (values, cpu.values)]
    assert noises[0] == pytest.approx(noises[1], rel=0.02, abs=1e-6)


def awkward_shape(type_name):
    """Several thread blocks each way, and neither rows nor columns fill the last."""
    return 70, {1: 520, 32: 352, 256: 1280}[_core.types()[type_name].block_weights]


@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
@pytest.mark.parametrize(("rank", "size"), [(1, 2e-5), (16, 3e-4), (130, 0.002), (3, 0.03)])
@pytest.mark.parametrize("type_name", TYPES)
def test_the_kernel_rounds_as_the_cpu_does(cuda, type_name, rank, size, rounding, monkeypatch):
    monkeypatch.setenv("LORABAKE_FORCE_F32", "1")
    shape = awkward_shape(type_name)
    pair, change = lora_pair("x", *shape, rank, deviation=(size / rank**0.5) ** 0.5)
    stored, adapters = tensor("x.weight", normal(0, *shape), type_name), [(pair | {"x.alpha": 1.5 * rank}, -0.5)]

    data, result = merge_on_device(cuda, stored, adapters, rounding=rounding)

    assert result.backend == "fused"
    assert_rounded_alike(data, merge([stored], adapters, rounding=rounding)["x.weight"], stored, -0.75 * change)
    assert merge_on_device(cuda, stored, adapters, source="device", rounding=rounding)[0] == data


def test_the_kernel_rounds_rows_that_are_alike_as_the_cpu_does(cuda):
    pair, change = lora_pair("x", 70, 352, 16, deviation=0.01)
    stored = tensor("x.weight", normal(0, 70, 352) + normal(1, 352), "Q4_0")
    data, _ = merge_on_device(cuda, stored, [(pair, 1)])
    assert_rounded_alike(data, merge([stored], [(pair, 1)])["x.weight"], stored, change)


@pytest.mark.parametrize("shape", [(1, 1), (9, 7), (33, 299), (8, 256), (65, 264)], ids=str)
@pytest.mark.parametrize("type_name", FLOAT_TYPES)
def test_floats_of_any_shape_are_the_cast_of_the_sum(cuda, type_name, shape):
    # Multiples of 2^-10 and their products add exactly, whatever the order.
    def exact(seed, *sizes):
        return np.round(normal(seed, *sizes) * 1024) / 1024

    stored, up, down = tensor("x.weight", exact(0, *shape), type_name), exact(1, shape[0], 3), exact(2, 3, shape[1])
    adapters = [({"x.lora_B.weight": up, "x.lora_A.weight": down}, 1)]
    data, result = merge_on_device(cuda, stored, adapters, source="device", rounding="nearest")
    assert result.backend == "fused"
    assert data == tensor("", values_of(stored) + up @ down, type_name).read()


@pytest.mark.parametrize("source", ["in place", "device", "host"])
@pytest.mark.parametrize("type_name", TYPES)
def test_overlapping_pieces_of_two_adapters_leave_the_rest_as_it_was(cuda, type_name, source):
    stored, order = tensor("a", normal(0, 100, 768), type_name), np.random.default_rng(0).permutation(45)
    targets = [
        Target(["x.weight"], (45, 768), [Placement("a", Span(3, 45, tuple(order.tolist())))]),
        Target(["y.weight"], (300, 50), [Placement("a", Span(41, 50), Span(259, 300), transposed=True, width=768)]),
    ]
    (x, x_change), (y, y_change) = lora_pair("x", 45, 768, 5), lora_pair("y", 300, 50, 2, seed=1)
    change = np.zeros(stored.shape)
    change[3:48] = x_change[order]
    change[41:91, 259:559] += 2 * y_change.T

    data, result = merge_on_device(cuda, stored, [(x, 1), (y, 2)], targets, source=source)

    cpu = merge([stored], [(x, 1), (y, 2)], targets)["a"]
    assert result.backend == "fused"
    assert_rounded_alike(data, cpu, stored, change)
    before, after = (np.frombuffer(each, np.uint8).reshape(100, 3, -1) for each in (stored.read(), data))
    is_untouched = ~change.reshape(100, 3, -1).any(axis=2)
    np.testing.assert_array_equal(after[is_untouched], before[is_untouched])
    (measured,) = result.tensors
    assert measured.noise == pytest.approx(cpu.result.noise, rel=0.2, abs=1e-6)
    for own, expected in zip(measured.adapters, cpu.result.adapters, strict=True):
        assert own.kept == pytest.approx(expected.kept, abs=4 * own.standard_error + 1e-4)


@pytest.mark.parametrize("type_name", ["BF16", "Q4_K"])
def test_a_stack_of_experts(cuda, type_name):
    stored = tensor("x.weight", normal(0, 3, 21, 256), type_name)
    up, down = normal(1, 3, 21, 4), normal(2, 3, 4, 256)
    adapter = {"x.lora_B.weight": up, "x.lora_A.weight": down}
    data, result = merge_on_device(cuda, stored, [(adapter, 1)])
    assert result.backend == "fused"
    assert_rounded_alike(data, merge_one(stored, adapter), stored, up @ down)


@pytest.mark.parametrize("type_name", ["BF16", "Q4_K", "IQ4_NL"])
def test_all_other_work_passes_through_the_cpu_and_gives_its_bytes(cuda, type_name):
    stored = tensor("x.weight", normal(0, 32, 256), type_name)
    cases = [(name, {}) for name in ALGORITHMS if type_name == "IQ4_NL" or not name.startswith("lora")]
    cases += [("lora", {"backend": "cpu"})] + [("lora", {"rounding": "nearest"})] * (type_name != "BF16")
    for name, options in cases:
        adapter = make_case(name, stored.shape, seed=1).named("x")
        data, result = merge_on_device(cuda, stored, [(adapter, 1)], **options)
        assert (result.backend, data) == ("cpu", merge_one(stored, adapter, **options).data), name


def test_a_misaligned_tensor_passes_through_the_cpu(cuda):
    stored, (pair, _) = tensor("x.weight", normal(0, 32, 256), "F16"), lora_pair("x", 32, 256)
    data, result = merge_on_device(cuda, stored, [(pair, 1)], misalignment=2)
    assert (result.backend, data) == ("cpu", merge_one(stored, pair).data)


def test_without_room_for_the_factors_the_cpu_takes_over(emulated, monkeypatch):
    monkeypatch.setenv("LORABAKE_EMULATE_CUDA", "100")
    stored, (pair, _) = tensor("x.weight", normal(0, 32, 256), "Q4_K"), lora_pair("x", 32, 256)
    data, result = merge_on_device(emulated, stored, [(pair, 1)])
    assert (result.backend, data) == ("cpu", merge_one(stored, pair).data)


@pytest.mark.parametrize(("type_name", "strength"), [*((name, 1e30) for name in TYPES), ("F16", 1e9), ("Q4_K", 1e14)])
def test_a_result_too_large_for_the_type_is_an_error(cuda, type_name, strength):
    pair, _ = lora_pair("x", 8, 256, deviation=1e6 if strength == 1e30 else 0.02)
    with pytest.raises(LorabakeError) as failure:
        merge_on_device(cuda, tensor("x.weight", normal(0, 8, 256), type_name), [(pair, strength)])
    assert failure.value.code == "overflow"


@pytest.mark.parametrize("type_name", TYPES)
def test_a_damaged_model_is_an_error(cuda, type_name):
    data = bytearray(tensor("", normal(0, 8, 256), type_name).read())
    data[-len(data) // 8 :] = b"\xff" * (len(data) // 8)
    stored = _core.Tensor("x.weight", type_name, (8, 256), _core.Source.memory(data))
    with pytest.raises(LorabakeError) as failure:
        merge_on_device(cuda, stored, [(lora_pair("x", 8, 256)[0], 1)])
    assert failure.value.code == "not_finite"


@pytest.mark.parametrize("size", [1e-4, 0.003])
@pytest.mark.parametrize("fault", ["idle", "rows", "pieces"])
@pytest.mark.parametrize("type_name", TYPES)
def test_a_kernel_that_gives_wrong_numbers_is_caught(emulated, monkeypatch, type_name, fault, size):
    """Also where the change is far below the type's step, and the right result differs little from the base."""
    monkeypatch.setenv("LORABAKE_EMULATE_CUDA_FAULT", fault)
    stored = tensor("x.weight", normal(0, 64, 2048), type_name)  # as many weights as the check looks at
    adapters = [(lora_pair("x", 64, 2048, 4, seed=seed, deviation=(size / 2) ** 0.5)[0], 1) for seed in (0, 5)]
    with pytest.raises(LorabakeError, match=r"the fused CUDA kernel gives wrong numbers for x\.weight") as failure:
        merge_on_device(emulated, stored, adapters)
    assert failure.value.code == "io_error"


@pytest.mark.parametrize("type_name", ["BF16", "Q8_0"])
def test_the_figures_see_a_change_to_one_expert_of_many(cuda, type_name):
    pair, change = lora_pair("x", 4000, 256, deviation=0.003)
    is_changed = (np.arange(4000) // 16 == 41)[:, None]
    pair["x.lora_B.weight"] *= is_changed
    stored = tensor("x.weight", normal(0, 4000, 256), type_name)

    data, result = merge_on_device(cuda, stored, [(pair, 1)])

    actual = kept(values_of(stored), decode(data, type_name, stored.shape), change * is_changed)
    assert (result.backend, actual) == ("fused", pytest.approx(1, abs=0.2))
    assert result.adapters[0].kept == pytest.approx(actual, abs=0.02)
