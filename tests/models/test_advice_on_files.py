"""Where a refusal about a model's files or an output's name gives advice, following it gives the right model."""

import shutil

import numpy as np
import pytest

from lorabake import LorabakeError, apply_in_place, apply_lora
from support import fault_jobs
from support.files import lora_pair, normal, read_tensors, write_peft, write_safetensors
from support.merging import (
    DOWN,
    HF_UP,
    INNER,
    UP,
    VOCABULARY,
    WIDTH,
    hf_folder,
    hf_tensors,
    refusal,
    split_gguf,
    up_adapter,
)


@pytest.fixture
def style(tmp_path):
    return up_adapter(tmp_path / "style")


def assert_merged(output, change, name=f"{HF_UP}.weight"):
    files = output.glob("*.safetensors") if output.is_dir() else [output]
    merged = {key: tensor for file in files for key, tensor in read_tensors(file).items()}
    np.testing.assert_allclose(merged[name].values, normal(3, INNER, WIDTH) + change, rtol=0, atol=1e-8)


def test_one_of_several_models_is_named(tmp_path, style):
    base = hf_folder(tmp_path / "base", tied=True)
    (base / "model.safetensors").rename(base / "a.safetensors")
    write_safetensors(base / "b.safetensors", {name: 2 * values for name, values in hf_tensors(tied=True).items()})
    assert "Name one of them" in refusal(tmp_path, "invalid_file", base, style[0], "out")
    assert_merged(apply_lora(base / "a.safetensors", style[0], tmp_path / "out.safetensors").output, style[1])
    # The file goes without the config that ties its head, which must not let a change to the head reach the embedding.
    head = write_peft(tmp_path / "head", lora_pair("lm_head", VOCABULARY, WIDTH)[0], r=4, lora_alpha=8)
    with pytest.raises(LorabakeError):
        apply_lora(base / "a.safetensors", head, tmp_path / "head.safetensors")


def test_the_last_checkpoint_is_given(tmp_path, style):
    hf_folder(tmp_path / "run/checkpoint-900", tensors={name: 2 * values for name, values in hf_tensors().items()})
    hf_folder(tmp_path / "run/checkpoint-1000")
    last = refusal(tmp_path, "invalid_file", tmp_path / "run", style[0], "out").rpartition("the last: ")[2]
    assert_merged(apply_lora(last, style[0], tmp_path / "out").output, style[1])


def test_a_weights_file_is_given_for_a_broken_index(tmp_path, style):
    """One shard must not pass for the model."""
    base = hf_folder(tmp_path / "base", shards=2)
    (base / "model.safetensors.index.json").write_text("{}")
    assert "its weights file" in refusal(tmp_path, "invalid_config", base, style[0], "out")
    shard = base / "model-00002-of-00002.safetensors"
    assert "no index" in refusal(tmp_path, "invalid_config", shard, style[0], "out.safetensors")
    (base / "model.safetensors.index.json").unlink()
    output = apply_lora(shard, style[0], tmp_path / "out.safetensors").output
    assert read_tensors(output).keys() == hf_tensors().keys()
    assert_merged(output, style[1])


def test_a_missing_shard_is_downloaded(tmp_path, style):
    base, other = hf_folder(tmp_path / "base", shards=2), hf_folder(tmp_path / "other", shards=3)
    shard = base / "model-00002-of-00002.safetensors"
    shard.rename(tmp_path / "download")
    assert "Download it too" in refusal(tmp_path, "not_found", base, style[0], "out")
    shutil.copyfile(other / "model-00003-of-00003.safetensors", shard)
    assert "does not hold it" in refusal(tmp_path, "invalid_file", base, style[0], "out")
    (tmp_path / "download").replace(shard)
    assert_merged(apply_lora(base, style[0], tmp_path / "out").output, style[1])


def test_parts_get_their_names_again_and_the_output_loses_its_numbers(tmp_path, style):
    parts = split_gguf(tmp_path, {DOWN: normal(4, WIDTH, INNER), UP: normal(3, INNER, WIDTH)}, 2)
    renamed = [part.rename(tmp_path / f"{letter}.gguf") for part, letter in zip(parts, "ab", strict=True)]
    assert "their names again" in refusal(tmp_path, "invalid_file", renamed[0], style[0])
    for order, is_right in ((renamed[::-1], False), (renamed, True)):
        for file, part in zip(order, parts, strict=True):
            shutil.copyfile(file, part)
        if not is_right:
            assert "does not belong" in refusal(tmp_path, "invalid_file", parts[0], style[0])
    assert "Leave the numbers out" in refusal(tmp_path, "invalid_argument", parts[0], style[0], "x-00001-of-00003.gguf")
    output = apply_lora(parts[0], style[0], tmp_path / "x.gguf").output
    assert read_tensors(output).keys() == {UP, DOWN}
    assert_merged(output, style[1], UP)


def test_one_of_several_models_alone_is_told_what_it_lacks(tmp_path):
    job = fault_jobs.several_models(tmp_path, 0)(1, False)[1]
    assert "one model alone" in refusal(tmp_path, "invalid_argument", job["model"], job["adapter"])
    alone = apply_lora(job["model"]["diffusion_model"], job["adapter"], tmp_path / "out.gguf")
    assert any("left out 2 keys" in warning for warning in alone.warnings)
    assert len(apply_lora(job["model"], job["adapter"], tmp_path / "out").tensors) == len(alone.tensors) + 1


def test_the_model_is_given_a_contiguous_copy(tmp_path):
    factors, change = lora_pair("layer", 48, 32)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", factors)
    weights = {"layer.weight": normal(1, 32, 48).T}
    with pytest.raises(LorabakeError, match="Give the model a contiguous copy"):
        apply_in_place(weights, adapter)
    weights["layer.weight"] = np.ascontiguousarray(weights["layer.weight"])
    apply_in_place(weights, adapter)
    np.testing.assert_allclose(weights["layer.weight"], normal(1, 32, 48).T + change, rtol=0, atol=1e-8)
