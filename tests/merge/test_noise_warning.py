"""A heavy adapter on a coarse type is kept, and may still drown in the noise of rounding."""

import numpy as np
import pytest

from lorabake import apply_in_place, apply_lora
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


def test_a_denoiser_gets_none(tmp_path):
    module = "double_blocks.0.img_attn.proj"
    base = write_gguf(tmp_path / "base.gguf", {f"{module}.weight": (normal(0, 256, 256), "Q2_K")}, "flux")
    adapter = write_safetensors(tmp_path / "ink.safetensors", lora_pair(module, 256, 256)[0])
    report = apply_lora(base, adapter, tmp_path / "out.gguf")
    assert (report.tensors[0].noise > 0.1, report.warnings) == (True, [])
