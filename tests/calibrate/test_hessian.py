"""The tables that are made of a weight's inputs, and a plan that is given them."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import lorabake
from lorabake._calibrate.hessian import MEDIAN_DAMPING, MIN_TOKENS, OWN_DAMPING, RESIDUAL_GAIN, attach_hessians, moments
from lorabake._output.files import FileOutput
from support.calibration_inputs import correlated_inputs, output_error
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_peft

COLUMNS, ROWS = 352, 72
STACK, GATE, UP = (f"blk.0.ffn_{name}.weight" for name in ("up_exps", "gate", "up"))


def parts(table):
    order, d, factors = table[:, 0].astype(int), table[:, 1].astype(float), table[:, 2:].astype(float)
    return order, d, *np.split(factors, 2, axis=1)


def test_the_table_factors_a_close_likeness_of_the_second_moments():
    inputs, _ = correlated_inputs(0, 2500, COLUMNS)
    order, d, u, p = parts(moments(inputs, "x").table)
    exact = inputs[:, order].astype(float).T @ inputs[:, order]
    exact /= np.median(np.diag(exact))
    likeness = np.diag(d) + u @ u.T
    assert (np.diff(np.diag(exact)) < 1e-4).all()
    rest = exact - u @ u.T
    assert np.linalg.norm(rest) < 0.01 * np.linalg.norm(exact)
    assert np.linalg.eigvalsh(rest).min() > -1e-3
    np.testing.assert_allclose(d, RESIDUAL_GAIN * np.diag(rest) + MEDIAN_DAMPING + OWN_DAMPING * np.diag(exact), 1e-3)
    upper = np.linalg.cholesky(likeness[::-1, ::-1])[::-1, ::-1]
    np.testing.assert_allclose(np.triu(u @ p.T, 1), np.triu(upper / np.diag(upper), 1), atol=1e-4)


@pytest.mark.parametrize("kind", ["one token again and again", "dead columns", "tiny", "huge"])
def test_degenerate_inputs_give_a_usable_table(kind):
    inputs, _ = correlated_inputs(0, 1100, COLUMNS)
    inputs = {
        "one token again and again": np.tile(inputs[0], (1100, 1)),
        "dead columns": inputs * (np.arange(COLUMNS) % 5 == 0),
        "tiny": 1e-12 * inputs,
        "huge": 1e12 * inputs,
    }[kind]
    order, d, u, p = parts(moments(inputs, "x").table)
    assert sorted(order) == list(range(COLUMNS))
    assert (d > 0).all()
    assert np.isfinite([u, p]).all()
    np.testing.assert_allclose((u**2).sum(1) + d, (inputs.astype(float) ** 2).sum(0)[order] / unit(inputs), 0.2, 0.2)


def unit(inputs):
    squares = (inputs.astype(float) ** 2).sum(0)
    return np.median(squares[squares > 0])


def test_inputs_that_are_not_finite_are_refused():
    inputs, _ = correlated_inputs(0, 200, COLUMNS)
    inputs[150, 3] = np.inf
    with pytest.raises(lorabake.LorabakeError, match="inputs of x hold NaN") as caught:
        moments(inputs, "x")
    assert caught.value.code == "not_finite"


@pytest.fixture
def merge(tmp_path, monkeypatch):
    """Merges a change to three experts and two plain weights. Returns base, result and change by the tensor's name."""
    shapes = {STACK: (3, ROWS, COLUMNS), GATE: (ROWS, COLUMNS), UP: (ROWS, COLUMNS)}
    tensors = {name: (normal(seed, *shape), "Q4_0") for seed, (name, shape) in enumerate(shapes.items())}
    base = write_gguf(tmp_path / "base.gguf", tensors)
    modules = [*(f"experts.{expert}.up_proj" for expert in range(3)), "gate_proj", "up_proj"]
    pairs = [lora_pair(f"model.layers.0.mlp.{name}", ROWS, COLUMNS, seed=seed) for seed, name in enumerate(modules)]
    factors = {key: value for pair, _ in pairs for key, value in pair.items()}
    adapter = write_peft(tmp_path / "adapter", factors, r=4, lora_alpha=2)
    *stack, gate, up = (0.5 * product for _, product in pairs)
    changes, write = {STACK: np.stack(stack), GATE: gate, UP: up}, FileOutput.write

    def run(inputs, **options):
        def attach_and_write(output, *arguments):
            attach_hessians(output._plan, inputs, tmp_path)
            return write(output, *arguments)

        monkeypatch.setattr(FileOutput, "write", attach_and_write)
        lorabake.apply_lora(base, adapter, tmp_path / "out.gguf", overwrite=True, **options)
        before, after = read_tensors(base), read_tensors(tmp_path / "out.gguf")
        return {name: (before[name].values, after[name].values, changes[name]) for name in shapes}

    return run


def test_a_few_massive_tokens_do_not_spoil_the_others(merge):
    inputs, hessian = correlated_inputs(0, 600, COLUMNS)
    massive = inputs.copy()
    massive[::100] = 1000 * inputs[0]
    results = (merge({GATE: [rows]})[GATE] for rows in (inputs, massive))
    usual, with_massive = (output_error(base + change - result, hessian) for base, result, change in results)
    assert with_massive < 1.3 * usual


def test_each_expert_gets_what_its_tokens_allow(merge):
    (many, first), (few, second) = correlated_inputs(0, 600, COLUMNS), correlated_inputs(1, MIN_TOKENS - 1, COLUMNS)
    # So few tokens give only each column's importance, which gains nothing unless some columns stand out.
    sizes = np.where(np.arange(COLUMNS) % 32 == 0, 100, 1).astype(np.float32)
    few, second = few * sizes, second * np.outer(sizes, sizes)
    plain, calibrated = merge({}), merge({STACK: [many, few, few[:0]], GATE: [many]})

    def ratio(name, part, hessian):
        errors = ((base + change - result)[part] for base, result, change in (calibrated[name], plain[name]))
        return np.divide(*(output_error(error, hessian) for error in errors))

    assert ratio(GATE, ..., first) < 0.2
    assert ratio(STACK, 0, first) < 0.2
    assert ratio(STACK, 1, second) < 0.8
    for expert in zip(*calibrated[STACK], strict=True):
        assert kept(*expert) == pytest.approx(1, abs=0.15)
    np.testing.assert_array_equal(calibrated[UP][1], plain[UP][1])


def test_neither_our_threads_nor_those_of_blas_change_the_result(merge):
    inputs = {name: [correlated_inputs(seed, 1500, COLUMNS)[0]] for seed, name in enumerate([GATE, UP])}
    results = []
    for threads in (1, 3):
        with threadpool_limits(threads):
            results.append([result for _, result, _ in merge(inputs, threads=threads).values()])
    for one, many in zip(*results, strict=True):
        np.testing.assert_array_equal(one, many)
