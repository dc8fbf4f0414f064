"""A change that lies in a few rows or columns: the rounding, `kept` and the trial of coarse types must all see it."""

import ml_dtypes
import numpy as np
import pytest

from lorabake import LorabakeError, apply_lora
from support.files import kept, normal, read_tensors, write_gguf, write_peft, write_safetensors

ROWS, WIDTH = 20000, 256
FEW = np.random.default_rng(0).choice(ROWS, ROWS // 500, replace=False)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    weights = normal(1, ROWS, WIDTH).astype(ml_dtypes.bfloat16)
    path = write_safetensors(tmp_path_factory.mktemp("table") / "base.safetensors", {"table.weight": weights})
    return path, weights.astype(np.float32)


def factors(few=1.0, others=0.0, seed=2):
    """Their product has about 1e-5 times these sizes, which is a tenth of a step of BF16."""
    sizes = np.full((ROWS, 1), others, np.float32)
    sizes[FEW] = few
    return sizes * normal(seed, ROWS, 4, deviation=0.0025), normal(seed + 1, 4, WIDTH, deviation=0.002)


def lora(up, down):
    return {"table.lora_A.weight": down, "table.lora_B.weight": up}, up @ down


def diff(up, down):
    return {"table.diff": up @ down}, up @ down


def loha(up, down):
    ones = {"table.hada_w2_a": np.full_like(up, 0.5), "table.hada_w2_b": np.full_like(down, 0.5)}
    return {"table.hada_w1_a": up, "table.hada_w1_b": down} | ones, up @ down


def cancelling(up, down):
    """As PiSSA's adapters are saved: the factors are dense, and only their product is not."""
    start = normal(9, *up.shape, deviation=0.0025)
    return lora(np.hstack([start + up, -start]), np.vstack([down, down]))[0], up @ down


def merge(tmp_path, table, *adapters, **options):
    paths = [write_safetensors(tmp_path / f"ink{index}.safetensors", one) for index, one in enumerate(adapters)]
    report = apply_lora(table[0], paths, tmp_path / "out.safetensors", **options)
    return report, read_tensors(report.output)["table.weight"].values


@pytest.mark.parametrize("form", [lora, diff, loha, cancelling])
def test_a_light_change_to_a_few_rows_is_kept(tmp_path, table, form):
    tensors, change = form(*factors())
    report, merged = merge(tmp_path, table, tensors)
    actual = kept(table[1], merged, change)
    assert actual == pytest.approx(1, abs=0.15)
    assert (report.adapters[0].kept, report.warnings) == (pytest.approx(actual, abs=0.05), [])


def test_the_loss_of_a_few_rows_is_reported(tmp_path, table):
    tensors, change = lora(*factors())
    report, merged = merge(tmp_path, table, tensors, rounding="nearest")
    assert report.adapters[0].kept == pytest.approx(kept(table[1], merged, change), abs=0.01)
    assert report.adapters[0].verdict == "lost"
    noise = np.linalg.norm(merged - table[1] - change) / np.linalg.norm(table[1])
    assert report.tensors[0].noise == pytest.approx(noise, rel=0.05)


@pytest.mark.parametrize("form", [lora, diff, loha])
def test_a_few_heavy_rows_count_for_what_they_weigh(tmp_path, table, form):
    tensors, change = form(*factors(few=30, others=1))
    report, merged = merge(tmp_path, table, tensors, rounding="nearest")
    assert report.adapters[0].kept == pytest.approx(kept(table[1], merged, change), abs=0.03)


def test_a_few_heavy_rows_do_not_hide_the_loss_of_the_light_ones(tmp_path, table):
    tensors, change = lora(*factors(few=300, others=1))
    _, merged = merge(tmp_path, table, tensors)
    change[FEW] = 0
    assert kept(table[1], merged, change) == pytest.approx(1, abs=0.02)


def test_a_change_to_one_column(tmp_path, table):
    up, down = factors(others=1)
    down[:, np.arange(WIDTH) != 77] = 0
    tensors, change = lora(up, down)
    report, merged = merge(tmp_path, table, tensors)
    assert report.adapters[0].kept == pytest.approx(kept(table[1], merged, change), abs=0.01)
    assert report.adapters[0].kept == pytest.approx(1, abs=0.15)


def test_a_sparse_adapter_beside_a_dense_one_is_measured(tmp_path, table):
    report, _ = merge(tmp_path, table, lora(*factors(30, 30, seed=5))[0], lora(*factors(few=10))[0])
    assert [adapter.kept for adapter in report.adapters] == pytest.approx([1, 1], abs=0.03)


def test_only_a_change_of_zero_is_called_one(tmp_path, table):
    report, _ = merge(tmp_path, table, lora(*factors(few=0))[0])
    assert (report.adapters[0].kept, len(report.warnings)) == (None, 1)


def test_a_few_trained_tokens_are_measured(tmp_path, table):
    base = write_safetensors(tmp_path / "base.safetensors", {"model.embed_tokens.weight": table[1]})
    rows = {"model.embed_tokens.token_adapter.trainable_tokens_delta": normal(7, 2, WIDTH)}
    adapter = write_peft(tmp_path / "tokens", rows, r=4, trainable_token_indices=[5, 19001])
    assert apply_lora(base, adapter, tmp_path / "out.safetensors").adapters[0].kept == pytest.approx(1)


def test_the_trial_of_a_coarse_type_sees_a_few_rows(tmp_path, table):
    base = write_gguf(tmp_path / "base.gguf", {"table.weight": (table[1], "TQ2_0")}, architecture=None)
    up, down = factors(few=0)
    up[0] = normal(3, 4, deviation=0.2)
    with pytest.raises(LorabakeError) as caught:
        apply_lora(base, write_safetensors(tmp_path / "ink.safetensors", lora(up, down)[0]), tmp_path / "out.gguf")
    assert caught.value.code == "adapter_lost"
