"""Models as they lie on disks: splits, shards, folders, the hub's cache, and unusual headers."""

import json
import sys

import gguf
import numpy as np
import pytest

from lorabake import apply_lora, verify
from support.files import finish_gguf, lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors
from support.links import needs_links
from support.merging import (
    HF_UP,
    INNER,
    UP,
    VOCABULARY,
    WIDTH,
    contents,
    gguf_metadata,
    hf_folder,
    hf_tensors,
    llama_gguf,
    llama_tensors,
    refusal,
    safetensors_metadata,
    split_gguf,
    up_adapter,
)

INDEX = "model.safetensors.index.json"
PROJECTION = "double_blocks.0.img_attn.proj"


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


def float_tensors():
    return {name: entry[0] if isinstance(entry, tuple) else entry for name, entry in llama_tensors().items()}


def read_all(paths):
    return {name: tensor for path in sorted(paths) for name, tensor in read_tensors(path).items()}


def assert_merged(tensors, base, name, change):
    assert tensors.keys() == base.keys()
    for key, values in base.items():
        np.testing.assert_allclose(tensors[key].values, values + (change if key == name else 0), atol=1e-8)


@pytest.mark.parametrize("given", [0, 2])
def test_split_gguf_stays_split_under_a_numbered_name_and_is_joined_otherwise(tmp_path, given):
    parts, (adapter, change) = split_gguf(tmp_path, float_tensors()), up_adapter(tmp_path / "style")
    apply_lora(parts[given], adapter, tmp_path / "out-00001-of-00003.gguf")
    assert_merged(read_all(tmp_path.glob("out-*")), float_tensors(), UP, change)
    assert gguf_metadata(tmp_path / "out-00002-of-00003.gguf") == gguf_metadata(parts[1])

    joined = apply_lora(parts[given], adapter, tmp_path / "joined.gguf").output
    assert_merged(read_tensors(joined), float_tensors(), UP, change)
    assert not any(key.startswith("split.") for key in gguf_metadata(joined))


def test_split_gguf_counts_an_added_head(tmp_path):
    parts = split_gguf(tmp_path, float_tensors())
    adapter = write_peft(tmp_path / "head", lora_pair("lm_head", VOCABULARY, WIDTH)[0], r=4)
    (tmp_path / "out").mkdir()
    report = apply_lora(parts[0], adapter, tmp_path / "out")
    assert report.output.name == "split-head-00001-of-00003.gguf"
    fields = [gguf.GGUFReader(path).fields["split.tensors.count"] for path in (tmp_path / "out").iterdir()]
    assert [(field.contents(), field.types) for field in fields] == [(6, [gguf.GGUFValueType.INT32])] * 3


def test_split_gguf_with_a_part_missing_misplaced_or_renamed(tmp_path, adapter):
    parts = split_gguf(tmp_path, float_tensors())
    parts[1].write_bytes(parts[2].read_bytes())
    assert "does not belong" in refusal(tmp_path, "invalid_file", parts[0], adapter)
    parts[1].unlink()
    assert parts[1].name in refusal(tmp_path, "not_found", parts[0], adapter)
    assert "one of 3 parts" in refusal(tmp_path, "invalid_file", parts[0].rename(tmp_path / "lone.gguf"), adapter)


@pytest.mark.parametrize("given", [".", INDEX, "model-00002-of-00003.safetensors"])
def test_shards_keep_their_names_and_index(tmp_path, given):
    base, (adapter, change) = hf_folder(tmp_path / "base", shards=3), up_adapter(tmp_path / "style")
    output = apply_lora(base / given, adapter, tmp_path / "out").output
    assert contents(output).keys() == contents(base).keys()
    assert json.loads((output / INDEX).read_text()) == json.loads((base / INDEX).read_text())
    assert (output / "config.json").read_bytes() == (base / "config.json").read_bytes()
    assert_merged(read_all(output.glob("*.safetensors")), hf_tensors(), f"{HF_UP}.weight", change)
    assert {safetensors_metadata(path)["format"] for path in output.glob("*.safetensors")} == {"pt"}


def test_shards_join_under_a_file_name(tmp_path):
    base, (adapter, change) = hf_folder(tmp_path / "base", shards=3), up_adapter(tmp_path / "style")
    output = apply_lora(base, adapter, tmp_path / "out.safetensors").output
    assert_merged(read_tensors(output), hf_tensors(), f"{HF_UP}.weight", change)


def test_side_files_are_carried_and_stale_weights_are_not(tmp_path, adapter):
    base = hf_folder(tmp_path / "base")
    carried = ["tokenizer.json", "modeling_x.py", "audiovae.pth", "1_Pooling/config.json"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "original/params.json", "onnx/model.onnx", "q4.gguf"]
    for name in (*carried, *stale, ".git/HEAD", "checkpoint-5/trainer_state.json", "adapter_config.json"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    write_safetensors(base / "model.fp16.safetensors", hf_tensors())
    write_safetensors(base / "audiovae.safetensors", {"decoder.weight": normal(0, 2, 2)})
    apply_lora(base, adapter, base / "earlier")

    report = apply_lora(base, adapter, tmp_path / "out")
    files = {name for name, content in contents(report.output).items() if content is not None}
    assert files == {*carried, "audiovae.safetensors", "config.json", "model.safetensors"}
    assert ["Left out" in warning for warning in report.warnings] == [True]


@pytest.mark.parametrize(
    "name",
    [
        *("model.bin", "model.ckpt", "model.h5", "weights.npz", "Model.fp16.bin", "weights-00001-of-00002.pt"),
        *("model.ckpt.data-00000-of-00001", "ggml-model-f16.bin", "tiny.ckpt", "tiny.fp16.pth", "as-large.pt"),
    ],
)
def test_unmerged_copy_in_another_format_is_left_out(tmp_path, adapter, name):
    base = hf_folder(tmp_path / "base")
    size = (base / "model.safetensors").rename(base / "tiny.safetensors").stat().st_size
    (base / name).write_bytes(bytes(size // 2 if name == "as-large.pt" else 9))
    needed = ["2_Dense/pytorch_model.bin", "mel_filters.npz", "vocoder.ckpt", "model_args.bin", "spiece.model"]
    (base / "2_Dense").mkdir()
    for other in needed:
        (base / other).write_bytes(bytes(size // 3))
    report = apply_lora(base, adapter, tmp_path / "out")
    assert set(contents(report.output)) == {*needed, "2_Dense", "config.json", "tiny.safetensors"}
    assert [warning.startswith("Left out") and name in warning for warning in report.warnings] == [True]


@pytest.mark.parametrize("shard", ["../outside.safetensors", "..\\outside.safetensors", "/etc/x", "C:x", "", "a\0"])
def test_index_cannot_leave_the_folder(tmp_path, adapter, shard):
    base = hf_folder(tmp_path / "base", shards=2)
    write_safetensors(tmp_path / "outside.safetensors", hf_tensors())
    (base / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(hf_tensors(), shard)}))
    assert "inside the model's folder" in refusal(tmp_path, "invalid_config", base, adapter, "out")


def test_index_that_disagrees_with_its_shards(tmp_path, adapter):
    base = hf_folder(tmp_path / "base", shards=2)
    first, last = sorted(base.glob("*.safetensors"))
    write_safetensors(first, hf_tensors())
    assert "is in both" in refusal(tmp_path, "invalid_file", base, adapter, "out")
    write_safetensors(last, {"other": normal(0, 2)})
    assert "does not hold it" in refusal(tmp_path, "invalid_file", base, adapter, "out")
    last.unlink()
    assert last.name in refusal(tmp_path, "not_found", base, adapter, "out")
    (base / INDEX).write_text('{"weight_map": []}')
    assert "weight_map" in refusal(tmp_path, "invalid_config", base, adapter, "out")


def test_folder_with_no_model_or_several(tmp_path, adapter):
    folder = tmp_path / "base"
    folder.mkdir()
    assert "no safetensors or GGUF" in refusal(tmp_path, "not_found", folder, adapter)
    (folder / "pytorch_model.bin").write_bytes(b"PK")
    assert "save_pretrained" in refusal(tmp_path, "unsupported", folder, adapter)
    llama_gguf(folder / "a.gguf")
    assert apply_lora(folder, adapter, tmp_path / "merged.gguf").tensors[0].name == UP
    llama_gguf(folder / "b.gguf")
    assert "a.gguf, b.gguf" in refusal(tmp_path, "invalid_file", folder, adapter)


def cached(folder, cache, repository):
    """Moves a folder's files into the hub cache's layout."""
    root = cache / f"models--{repository.replace('/', '--')}"
    snapshot = root / "snapshots" / "0123abcd"
    snapshot.mkdir(parents=True)
    (root / "blobs").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(root / "blobs" / f"hash{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/hash{number}")
    return snapshot


@needs_links
def test_the_links_of_the_hubs_cache(tmp_path, adapter, monkeypatch):
    model = cached(hf_folder(tmp_path / "base", shards=2), tmp_path / "cache", "org/tiny")
    ink = cached(adapter, tmp_path / "cache", "org/ink")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path / "cache")

    output = apply_lora(model, ink).output
    assert str(output) == "tiny-ink"
    assert contents(output).keys() == contents(model).keys()
    assert not any(path.is_symlink() for path in output.iterdir())
    assert contents(tmp_path / "cache") == before

    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    hf_folder(tmp_path / "org" / "tiny")
    assert "model.safetensors" in contents(apply_lora("org/tiny", ink, "local").output)


def test_hub_id_without_the_client_and_a_mistyped_file(tmp_path, adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install -U huggingface_hub" in refusal(tmp_path, "not_found", "org/tiny", adapter)
    assert "hub" not in refusal(tmp_path, "not_found", "downloads/tiny.gguf", adapter)


def test_gguf_keeps_alignment_long_names_five_axes_and_its_records(tmp_path):
    long_name = f"model.diffusion_model.{'very_' * 20}long.weight"
    tensors = {long_name: normal(0, 3, 5), "patch.weight": normal(1, 4, 3, 1, 2, 2), "layer.weight": normal(2, 7, 3)}
    writer = gguf.GGUFWriter(tmp_path / "base", "wan")
    writer.add_custom_alignment(256)
    writer.add_int8("small", -3)
    writer.add_array("many", list(range(5000)))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish_gguf(writer)
    factors, change = lora_pair("layer", 7, 3)

    output = apply_lora(tmp_path / "base", write_safetensors(tmp_path / "a.sft", factors), tmp_path / "out").output
    assert_merged(read_tensors(output), tensors, "layer.weight", change)
    assert {tensor.data_offset % 256 for tensor in gguf.GGUFReader(output).tensors} == {0}
    assert output.read_bytes()[24:20_000] == (tmp_path / "base").read_bytes()[24:20_000]


def test_all_in_one_checkpoint_keeps_every_tensor_and_metadata_entry(tmp_path):
    name = f"model.diffusion_model.{PROJECTION}.weight"
    tensors = {name: normal(0, 32, 32), "vae.decoder.y.weight": normal(1, 3).astype(np.float16)}
    tensors |= {"empty": normal(0, 0), "step": np.array(7, np.int64), "mask": np.array([True, False, True])}
    base = write_safetensors(tmp_path / "base.safetensors", tensors, {"note": "é\n", "modelspec.hash_sha256": "0x1"})
    factors, change = lora_pair(f"diffusion_model.{PROJECTION}", 32, 32)
    output = apply_lora(base, write_safetensors(tmp_path / "a.sft", factors), tmp_path / "out.safetensors").output
    assert_merged(read_tensors(output), tensors, name, change)
    assert safetensors_metadata(output).keys() == {"note", "lorabake.merged"}
    assert safetensors_metadata(output)["note"] == "é\n"


@pytest.fixture
def flux_and_clip(tmp_path):
    clip = {"text_model.encoder.layers.0.mlp.fc1.weight": normal(1, 16, 8)}
    factors = lora_pair("lora_te1_text_model_encoder_layers_0_mlp_fc1", 16, 8)[0]
    factors |= lora_pair("lora_unet_double_blocks_0_img_attn_proj", 32, 32)[0]
    return {f"{PROJECTION}.weight": normal(0, 32, 32)}, clip, write_safetensors(tmp_path / "ink.safetensors", factors)


def test_several_roles_go_into_one_folder(tmp_path, flux_and_clip):
    flux, clip, adapter = flux_and_clip
    models = {
        "diffusion_model": write_gguf(tmp_path / "flux.gguf", flux, "flux"),
        "clip_l": write_safetensors(tmp_path / "clip.safetensors", clip),
    }
    report = apply_lora(models, adapter, tmp_path / "out")
    assert [tensor.file for tensor in report.tensors] == ["flux.gguf", "clip.safetensors"]
    assert contents(report.output).keys() == {"flux.gguf", "clip.safetensors"}
    assert [tensor.kept for tensor in verify(models, adapter, report.output).tensors] == pytest.approx([1, 1], abs=1e-3)
    assert "several models" in refusal(tmp_path, "invalid_argument", models, adapter, "out.gguf")


def test_diffusers_pipeline_folder(tmp_path, flux_and_clip):
    flux, clip, adapter = flux_and_clip
    base = tmp_path / "pipeline"
    classes = {"transformer": "FluxTransformer2DModel", "text_encoder": "CLIPTextModel", "vae": "AutoencoderKL"}
    for name, tensors in zip(classes, (flux, clip, {"conv.weight": normal(2, 2, 2)}), strict=True):
        (base / name).mkdir(parents=True)
        (base / name / "config.json").write_text("{}")
        write_safetensors(base / name / "diffusion_pytorch_model.safetensors", tensors)
    (base / "model_index.json").write_text(json.dumps({name: ["diffusers", cls] for name, cls in classes.items()}))
    before = contents(base)
    write_safetensors(base / "single-file.safetensors", flux)

    after = contents(apply_lora(base, adapter, tmp_path / "out").output)
    assert after.keys() == before.keys()
    assert {name.split("/")[0] for name in before if before[name] != after[name]} == {"transformer", "text_encoder"}
    assert verify(base, adapter, tmp_path / "out").ok


def test_awkward_paths(tmp_path):
    folder = tmp_path / "mes modèles, v1 [new]"
    folder.mkdir()
    base = llama_gguf(folder / "sha256-0123abcd")  # as Ollama names its files
    adapter = write_peft(folder / "styl é", lora_pair(HF_UP, INNER, WIDTH)[0], r=4)
    assert apply_lora(base, adapter, folder).output == folder / "sha256-0123abcd-styl é.gguf"
    output = apply_lora(base, adapter, folder / f"{'n' * 245}.GGUF").output
    assert UP in read_tensors(output.rename(tmp_path / "short.gguf"))  # Wine 8 resolves no long path, as NumPy asks
