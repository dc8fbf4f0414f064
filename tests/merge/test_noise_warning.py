"""An adapter on a coarse type is kept, and may still drown in the noise of rounding."""

import numpy as np
import pytest

from lorabake import apply_in_place, apply_lora
from support import layers
from support.files import lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import UP, gguf_metadata, llama_gguf, up_adapter
from support.resident import load

HEAVY = 1e-3  # a twentieth of the weights, as the difference between a model and its instruction-tuned version is


@pytest.mark.parametrize("type_name", ["Q2_K", "Q3_K", "Q4_0"])
def test_the_warning_gives_the_noise_and_a_remedy_that_works(tmp_path, type_name):
    base, (adapter, change) = llama_gguf(tmp_path / "base.gguf", type_name), up_adapter(tmp_path / "style", HEAVY)
    report = apply_lora(base, adapter, tmp_path / "out.gguf")
    before, after = (read_tensors(path)[UP].values for path in (base, report.output))
    noise = np.linalg.norm(after - before - change) / np.linalg.norm(before)

    (warning,) = report.warnings
    assert report.adapters[0].verdict == "present"
    assert float(warning.partition("noise of ")[2].partition("%")[0]) == pytest.approx(100 * noise, rel=0.1)
    assert 'merged_type="q8_0", or use calibrate="auto"' in warning
    for_arrays = warning.replace(', or use calibrate="auto"', "").replace(
        "Use", "Merge into a file with apply_lora and"
    )
    assert apply_in_place(load(base), adapter, metadata=gguf_metadata(base)).warnings == [for_arrays]

    wider = apply_lora(base, adapter, tmp_path / "wider.gguf", merged_type="q8_0")
    assert wider.warnings == []
    assert wider.tensors[0].noise < noise / 5


@pytest.mark.parametrize(
    ("type_name", "rms", "options"),
    [
        ("Q4_0", HEAVY / 30, {}),
        ("Q6_K", HEAVY, {}),
        ("F16", HEAVY, {"type": "q4_0"}),
        ("Q8_0", HEAVY, {"type": "q4_0"}),
    ],
)
def test_a_light_adapter_a_fine_type_and_a_narrowing_get_none(tmp_path, type_name, rms, options):
    base, (adapter, _) = llama_gguf(tmp_path / "base.gguf", type_name), up_adapter(tmp_path / "style", rms)
    assert apply_lora(base, adapter, tmp_path / "out.gguf", **options).warnings == []


def denoiser_job(folder, type_name, size):
    """A denoiser, and an adapter whose change is this share of its weight."""
    module, weight = "double_blocks.0.img_attn.proj", normal(0, 192, 256)
    base = write_gguf(folder / "base.gguf", {f"{module}.weight": (weight, type_name)}, "flux")
    factors, product = lora_pair(module, *weight.shape)
    scale = size * np.linalg.norm(weight) / np.linalg.norm(product)
    adapter = write_safetensors(folder / "ink.safetensors", factors | {f"{module}.alpha": np.float32(4 * scale)})
    return base, adapter, scale * product


@pytest.mark.parametrize("type_name", ["Q3_K", "Q4_0", "Q4_K"])
def test_a_light_adapter_on_a_denoiser_gets_its_ratio_and_a_remedy_that_works(tmp_path, type_name):
    base, adapter, change = denoiser_job(tmp_path, type_name, 0.004)
    report = apply_lora(base, adapter, tmp_path / "out.gguf")
    ((before,), (after,)) = ([one.values for one in read_tensors(path).values()] for path in (base, report.output))
    ratio = np.linalg.norm(after - before - change) / np.linalg.norm(change)

    (warning,) = report.warnings
    assert float(warning.partition("noise of ")[2].partition(" times")[0]) == pytest.approx(ratio, rel=0.15)
    assert 'merged_type="q8_0"' in warning
    (in_place,) = apply_in_place(load(base), adapter, metadata=gguf_metadata(base)).warnings
    assert in_place.partition(". ")[0] == warning.partition(". ")[0]

    wider = apply_lora(base, adapter, tmp_path / "wider.gguf", merged_type="q8_0")
    assert wider.warnings == []
    assert wider.tensors[0].noise < 2 * 0.004


@pytest.mark.parametrize(
    ("type_name", "size", "options"),
    [("Q2_K", 0.3, {}), ("Q4_K", 0.05, {}), ("Q8_0", 0.004, {}), ("Q6_K", 0.004, {"type": "q4_0"})],
)
def test_a_heavy_adapter_a_fine_type_and_a_narrowing_get_none_on_a_denoiser(tmp_path, type_name, size, options):
    base, adapter, _ = denoiser_job(tmp_path, type_name, size)
    assert apply_lora(base, adapter, tmp_path / "out.gguf", **options).warnings == []


@pytest.mark.parametrize(("kind", "is_coarse"), [("nvfp4", True), ("w4a4", True), ("int8-rotated", False)])
def test_quantized_layers_of_four_bits_get_it_too(tmp_path, kind, is_coarse):
    _, adapter, change = denoiser_job(tmp_path, "Q8_0", 0.004)
    module = "double_blocks.0.img_attn.proj"
    stored = layers.encode(kind, module, normal(0, *change.shape))
    base = write_safetensors(tmp_path / "base.safetensors", stored)
    warnings = apply_lora(base, adapter, tmp_path / "out.safetensors").warnings
    assert ['merged_type="bf16"' in warning for warning in warnings] == [True] * is_coarse
    wider = apply_lora(base, adapter, tmp_path / "wider.safetensors", merged_type="bf16")
    assert (wider.warnings, wider.tensors[0].noise < 0.004) == ([], True)
