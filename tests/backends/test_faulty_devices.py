"""A device that gives wrong numbers, or fails, ends the merge with the reason. A sound one is not blamed."""

import subprocess
import sys

import numpy as np
import pytest

import lorabake
from lorabake import LorabakeError
from support.algorithms import ALGORITHMS, make_case
from support.command import SAMPLE, run, succeed
from support.core import merge, merge_one, tensor
from support.devices import Fault
from support.files import lora_pair, normal, write_safetensors

WRONG = "rpc0 gives wrong numbers for"


def assert_caught(stored, adapter, match=WRONG):
    with pytest.raises(LorabakeError, match=match) as failure:
        merge(stored, [(adapter, 1)], backend="rpc", threads=1)
    assert failure.value.code == "io_error"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_is_checked(serve, name):
    serve(fault=Fault("SCALE"))  # which every graph has
    assert_caught([tensor("x.weight", normal(0, 48, 40))], make_case(name, (48, 40), seed=1).named("x"))


@pytest.mark.parametrize(
    ("factor", "amount"), [(1.015, "2% of the change"), (0, "the whole change"), ("nan", "the whole change")]
)
def test_the_message_says_how_wrong(serve, factor, amount):
    serve(precision="f16", fault=Fault("MUL_MAT", factor))
    assert_caught([tensor("x.weight", normal(0, 48, 64), "Q8_0")], lora_pair("x", 48, 64)[0], f"LoRA: .* by {amount}")


@pytest.mark.parametrize(("operation", "name"), [("GET_ROWS", "boft"), ("ADD", "glora"), ("MUL", "loha")])
def test_a_graph_is_checked_although_another_kind_has_passed(serve, operation, name):
    serve(fault=Fault(operation))
    stored = [tensor(f"{module}.weight", normal(0, 48, 40)) for module in "ab"]
    assert_caught(stored, lora_pair("a", 48, 40)[0] | make_case(name, (48, 40)).named("b"))


def test_a_graph_is_checked_although_another_shape_has_passed(serve):
    serve(fault=Fault("MUL_MAT", least_columns=64))
    stored = [tensor("a.weight", normal(0, 48, 40)), tensor("b.weight", normal(0, 48, 64))]
    assert_caught(stored, lora_pair("a", 48, 40)[0] | lora_pair("b", 48, 64)[0])


def test_a_change_of_zero_does_not_count_as_a_pass(serve):
    serve(fault=Fault("MUL_MAT"))
    adapter = lora_pair("a", 48, 40)[0] | lora_pair("b", 48, 40)[0]
    adapter["a.lora_B.weight"] *= 0
    assert_caught([tensor(f"{module}.weight", normal(0, 48, 40)) for module in "ab"], adapter)


def test_a_device_that_goes_wrong_later_is_caught(serve):
    serve(fault=Fault("MUL_MAT", first=10))
    modules = [f"m{i}" for i in range(70)]
    adapter = {key: value for module in modules for key, value in lora_pair(module, 8, 40)[0].items()}
    assert_caught([tensor(f"{module}.weight", normal(0, 8, 40)) for module in modules], adapter)


def test_the_command_writes_nothing_and_its_advice_works(serve, tmp_path):
    serve(fault=Fault("MUL_MAT"))
    outcome = run(*SAMPLE, "-o", tmp_path / "merged.gguf", "--backend", "rpc")
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [])
    assert WRONG in outcome.err
    assert "--backend cpu" in " ".join(outcome.err.split())
    succeed(*SAMPLE, "-o", tmp_path / "merged.gguf", "--backend", "cpu")
    succeed("verify", "--merged", tmp_path / "merged.gguf", *SAMPLE)


def test_arrays_stay_as_they_were(serve, tmp_path):
    serve(fault=Fault("MUL_MAT"))
    adapter = write_safetensors(tmp_path / "adapter.safetensors", lora_pair("x", 48, 40)[0])
    weights = {"x.weight": normal(0, 48, 40)}
    with pytest.raises(LorabakeError, match=WRONG):
        lorabake.apply_in_place(weights, adapter, backend="rpc")
    with lorabake.Switcher(weights, backend="rpc") as switcher:
        with pytest.raises(LorabakeError, match=WRONG):
            switcher.set(adapter)
        np.testing.assert_array_equal(weights["x.weight"], normal(0, 48, 40))


def test_when_ggml_ends_the_process_its_errors_are_printed(serve, tmp_path):
    serve(fault=Fault("MUL_MAT", "exit"))
    command = [sys.executable, "-m", "lorabake", *SAMPLE, "-o", tmp_path / "merged.gguf", "--backend", "rpc"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert ended.returncode != 0
    assert "lorabake: ggml ends the process: " in ended.stderr
    assert "RPC server crashed" in ended.stderr
    assert not (tmp_path / "merged.gguf").exists()


@pytest.mark.parametrize(("name", "code"), [("glora", "not_finite"), ("loha", "overflow")])
def test_a_sound_device_is_not_blamed_for_its_input(backend, name, code):
    weight, adapter = normal(0, 48, 40), make_case(name, (48, 40)).named("x")
    if code == "not_finite":
        weight[3, 5] = np.nan
    else:
        adapter = {key: np.float32(1e13) * value for key, value in adapter.items()}
    with pytest.raises(LorabakeError) as failure:
        merge_one(tensor("x.weight", weight), adapter, backend=backend)
    assert failure.value.code == code
