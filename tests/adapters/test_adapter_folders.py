"""Finding the adapter in what the user points at."""

import json
import shutil
import zipfile

import pytest

from lorabake._adapters import open_adapter
from support.adapter_cases import Base
from support.files import lora_pair, write_gguf, write_peft, write_safetensors
from support.links import needs_links

PAIR, PRODUCT = lora_pair("layer", 12, 20)


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path, {"layer.weight": (12, 20), "norm.scale": (12,)})


@pytest.fixture
def folder(tmp_path):
    return write_peft(tmp_path / "my adapter, é", PAIR, r=4, lora_alpha=10, base_model_name_or_path="org/base")


@pytest.mark.parametrize("given", ["", "adapter_model.safetensors", "adapter_config.json"])
def test_a_file_stands_for_its_folder(base, folder, given):
    base.check(folder / given, {"layer.weight": 2.5 * PRODUCT})
    opened = open_adapter(folder / given)
    assert (opened.name, opened.path, opened.declared_base) == (folder.name, folder, "org/base")
    assert [file.name for file in opened.files] == ["adapter_model.safetensors", "adapter_config.json"]


@pytest.mark.parametrize("name", ["ADAPTER_MODEL.SAFETENSORS", "adapter_model.bin", "renamed.safetensors", "bare"])
def test_the_format_goes_by_content_and_the_config_is_found(base, folder, name):
    (folder / "training_args.bin").write_bytes(b"")
    weights = (folder / "adapter_model.safetensors").rename(folder / name)
    base.check(weights, {"layer.weight": 2.5 * PRODUCT})


def test_a_config_is_not_lent_to_other_files_in_its_folder(base, folder):
    base.check(write_safetensors(folder / "other.safetensors", PAIR), {"layer.weight": PRODUCT})


def test_peft_keys_without_their_config_have_no_known_scale(base, folder):
    copy = shutil.copy(folder / "adapter_model.safetensors", folder / "copy.safetensors")
    base.refuses(copy, "invalid_config", '"r": 4, "lora_alpha": 4} gives scale 1')
    (folder / "adapter_config.json").unlink()
    base.refuses(folder, "invalid_config", "adapter_config.json")


@needs_links
def test_the_hub_cache_is_read_through_its_links(base, folder, tmp_path):
    snapshot = tmp_path / "models--org--poems" / "snapshots" / "0123abcd"
    snapshot.mkdir(parents=True)
    for index, file in enumerate(sorted(folder.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(tmp_path / f"blob{index}"))
    base.check(snapshot / "adapter_model.safetensors", {"layer.weight": 2.5 * PRODUCT})
    assert open_adapter(snapshot).name == "poems"


def test_a_trainers_folder_names_its_last_checkpoint(base, tmp_path):
    for step in (500, 1000, 90):
        write_peft(tmp_path / "run" / f"checkpoint-{step}", PAIR, r=4, lora_alpha=step)
    base.refuses(tmp_path / "run", "invalid_file", "the last: .*checkpoint-1000$")
    write_peft(tmp_path / "run", PAIR, r=4, lora_alpha=2)
    base.check(tmp_path / "run", {"layer.weight": PRODUCT / 2})


def test_a_folder_needs_exactly_one_adapter(base, tmp_path):
    (folder := tmp_path / "loras").mkdir()
    base.refuses(folder, "not_found", "holds no adapter")
    write_safetensors(folder / "ink.safetensors", PAIR)
    write_safetensors(folder / "oil.safetensors", PAIR)
    base.refuses(folder, "invalid_file", "ink.safetensors, oil.safetensors")
    (folder / "oil.safetensors").unlink()
    base.check(folder, {"layer.weight": PRODUCT})


def test_a_config_without_weights(base, folder):
    (folder / "adapter_model.safetensors").unlink()
    base.refuses(folder, "not_found", "Put adapter_model.safetensors beside it")


def test_a_whole_model_is_no_adapter(base, tmp_path):
    gguf = write_gguf(tmp_path / "model.gguf", {"layer.weight": PRODUCT.astype("f")})
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for model in (shutil.copy(base.file, tmp_path / "folder"), tmp_path / "folder", gguf):
        base.refuses(model, "invalid_file", "whole model.*swapped")


def test_files_that_sharded_training_leaves_empty(base, tmp_path):
    base.refuses(write_peft(tmp_path / "none", {}), "invalid_file", "holds no tensors")
    flat = {name: tensor.ravel()[:0] for name, tensor in PAIR.items()}
    base.refuses(write_peft(tmp_path / "flat", flat), "invalid_file", "is empty")


def test_a_zipped_folder_is_to_be_unpacked(base, folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "adapter.zip", "w") as archive:
        archive.write(folder / "adapter_model.safetensors", "adapter/adapter_model.safetensors")
    base.refuses(tmp_path / "adapter.zip", "invalid_file", "Unpack it")


def test_a_gguf_container_holds_any_dialect(base, tmp_path):
    base.check(write_gguf(tmp_path / "adapter.gguf", PAIR, architecture=None), {"layer.weight": PRODUCT})


def test_an_activated_lora_in_llama_cpps_format(base, tmp_path):
    pair, _ = lora_pair("layer.weight", 12, 20, suffixes=("lora_a", "lora_b"))
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.alora.invocation_tokens": [5, 6]}
    base.refuses(write_gguf(tmp_path / "adapter.gguf", pair, metadata=metadata), "unsupported", "activated LoRA")
