"""A dict of tensors means what a single file with the same keys and header does."""

import json

import numpy as np
import pytest

from lorabake import Adapter, LorabakeError, Switcher, apply_lora, apply_to_copy, verify
from support.files import lora_pair, normal, write_gguf, write_safetensors
from support.resident import file_bytes

MODULE, SHAPE = "double_blocks.0.img_attn.proj", (48, 256)
WEIGHT, KEY = f"{MODULE}.weight", f"transformer.{MODULE}"
FACTORS, PRODUCT = lora_pair(KEY, *SHAPE)
WITH_ALPHA = FACTORS | {f"{KEY}.alpha": np.float32(6)}


def change_by(adapter):
    merged, report = apply_to_copy({WEIGHT: np.zeros(SHAPE, np.float32)}, adapter)
    return merged[WEIGHT], report


def test_a_merge_into_a_file_has_the_same_weights_and_is_recorded(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", {WEIGHT: (normal(1, *SHAPE), "Q8_0")}, "flux")
    by_file = apply_lora(base, write_safetensors(tmp_path / "ink.safetensors", WITH_ALPHA), tmp_path / "a.gguf")
    by_dict = apply_lora(base, WITH_ALPHA, tmp_path / "b.gguf")
    assert file_bytes(by_dict.output) == file_bytes(by_file.output) != file_bytes(base)
    assert verify(base, WITH_ALPHA, by_dict.output).ok
    (warning,) = apply_lora(by_dict.output, dict(reversed(WITH_ALPHA.items())), tmp_path / "c.gguf").warnings
    assert "already holds adapter" in warning
    assert apply_lora(by_dict.output, WITH_ALPHA | {f"{KEY}.alpha": 3}, tmp_path / "d.gguf").warnings == []


@pytest.mark.parametrize(
    ("adapter", "scale"),
    [
        ((WITH_ALPHA, 0.5), 0.75),
        ([WITH_ALPHA, Adapter(WITH_ALPHA, 2)], 4.5),
        ({key: np.asfortranarray(factor) for key, factor in FACTORS.items()} | {f"{KEY}.alpha": 6}, 1.5),
        (Adapter(FACTORS, metadata={"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 10})}), 2.5),
        (Adapter(FACTORS, metadata={}), 1),
    ],
)
def test_spellings_and_scales(adapter, scale):
    change, report = change_by(adapter)
    np.testing.assert_allclose(change, scale * PRODUCT, atol=1e-7)
    assert [warning for warning in report.warnings if "ComfyUI" not in warning] == []


def test_a_header_that_may_have_been_dropped_is_a_warning():
    (warning,) = change_by(FACTORS)[1].warnings
    assert "without an alpha, which are merged at scale 1" in warning


def test_a_state_dict_of_peft_needs_its_scale():
    factors, product = lora_pair("base_model.model.layer", *SHAPE)
    weights = {"layer.weight": np.zeros(SHAPE, np.float32)}
    with pytest.raises(LorabakeError, match="adapter_config"):
        apply_to_copy(weights, factors)
    merged, _ = apply_to_copy(weights, factors | {"base_model.model.layer.alpha": 6})
    np.testing.assert_allclose(merged["layer.weight"], 1.5 * product, atol=1e-7)


def test_the_header_names_it():
    (entry,) = change_by(Adapter(WITH_ALPHA, metadata={"ss_output_name": "styles/ink v2"}))[1].adapters
    assert (entry.name, entry.path) == ("styles_ink_v2", "<styles_ink_v2 in memory>")


def test_a_switcher_sees_that_it_was_trained_on():
    weights, tensors = {WEIGHT: np.zeros(SHAPE, np.float32)}, {key: value.copy() for key, value in WITH_ALPHA.items()}
    with Switcher(weights) as switcher:
        switcher.set(WITH_ALPHA)
        switcher.set(tensors)
        tensors[f"{KEY}.lora_B.weight"] *= 2
        switcher.set(tensors)
        np.testing.assert_allclose(weights[WEIGHT], 3 * PRODUCT, atol=1e-7)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"ink.safetensors": 0.5}, "not as a dict"),
        (lambda: Adapter({}), "holds no tensors"),
        (lambda: {1: normal(0, 2, 3)}, "a dict of tensors or an Adapter"),
        (lambda: WITH_ALPHA | {f"{KEY}.alpha": "six"}, "alpha is of the class str"),
        (lambda: WITH_ALPHA | {f"{KEY}.alpha": np.ones(1, complex)}, "complex128"),
        (lambda: {WEIGHT: normal(0, *SHAPE)}, "holds plain weights"),
        (lambda: Adapter("ink.safetensors", metadata={}), "for an adapter that is a dict"),
        (lambda: Adapter(WITH_ALPHA, role="t5xxl"), "^the adapter in memory is confined"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(LorabakeError, match=words):
        change_by(make())
