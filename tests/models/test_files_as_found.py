"""Files as people have them. Each gives the clean result, or a message that names the cause."""

import json
import sys

import gguf
import pytest

from lorabake import apply_lora
from support.command import succeed
from support.files import finish_gguf, lora_pair, normal, read_tensors, write_safetensors
from support.merging import HF_UP, INNER, UP, WIDTH, hf_folder, llama_gguf, refusal, up_adapter
from support.torch_files import write_torch

PAIR = lora_pair(HF_UP, INNER, WIDTH)[0]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"


@pytest.fixture
def model(tmp_path):
    return llama_gguf(tmp_path / "base.gguf")


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


def weights(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor.data for file in files for name, tensor in read_tensors(file).items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_json_file_saved_again_on_windows(tmp_path, adapter, encoding):
    base, names = hf_folder(tmp_path / "base", shards=2), tmp_path / "names.json"
    names.write_text('{"version": 1}')
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "é"}', encoding="utf-8")
    (adapter / "tokenizer.json").write_text('{"added_tokens": [{"id": 3, "content": "é"}]}', encoding="utf-8")
    clean = weights(apply_lora(base, adapter, tmp_path / "clean.safetensors").output)
    for path in list(tmp_path.rglob("*.json")):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    output = apply_lora(base, adapter, tmp_path / "out", name_map=names, tokenizer_from=adapter).output
    assert weights(output) == clean
    assert json.loads((output / "config.json").read_bytes())["eos_token_id"] == 3


@pytest.mark.parametrize("name", ["mes modèles, v1", "模型 (1) [x] 100%", "12:30,a:1", "C:\\loras"])
@pytest.mark.parametrize("suffixes", [(".GGUF", ".SAFETENSORS"), ("", "")], ids=["upper", "none"])
def test_awkward_names_on_the_command_line(tmp_path, monkeypatch, model, name, suffixes):
    if ":" in name and sys.platform == "win32":
        pytest.skip("Windows allows no colon in a name")
    monkeypatch.chdir(tmp_path)
    ink = write_safetensors(tmp_path / "ink.safetensors", PAIR)
    clean = weights(apply_lora(model, ink, "clean.gguf", strength=2).output)
    base, lora = model.rename(f"{name} base{suffixes[0]}"), ink.rename(f"{name}{suffixes[1]}")
    for flags in (["--lora", lora, "--strength", 2], ["--lora-scaled", f"{lora}:2"], ["--lora-scaled", lora, 2]):
        succeed("-m", base, *flags, "-o", f"{name} out.GGUF", "--force")
        assert weights(tmp_path / f"{name} out.GGUF") == clean


def test_a_models_config_goes_with_its_upper_case_weights(tmp_path, adapter):
    base = hf_folder(tmp_path / "base")
    file = (base / "model.safetensors").rename(base / "model.SAFETENSORS")
    assert {apply_lora(path, adapter, tmp_path / "out", dry_run=True).family for path in (base, file)} == {"llama"}


@pytest.mark.parametrize(
    "victim", ["base.gguf", "style/adapter_model.safetensors", "style/adapter_config.json", "imat"]
)
@pytest.mark.parametrize(
    ("content", "words"),
    [(POINTER, "Git LFS pointer"), (b"\n<!DOCTYPE html>\n<html>", "web page"), (bytes(4096), "zeros")],
    ids=["pointer", "page", "reserved"],
)
def test_what_a_failed_download_leaves(tmp_path, model, adapter, victim, content, words):
    (tmp_path / victim).write_bytes(content)
    code = "invalid_config" if victim.endswith(".json") else "invalid_file"
    message = refusal(tmp_path, code, model, adapter, imatrix=tmp_path / "imat")
    assert words in message
    assert str(tmp_path / victim) in message


@pytest.mark.parametrize("answer", [b'{"error": "Unauthorized"}', b"Entry not found"])
def test_a_servers_refusal_in_place_of_the_weights(tmp_path, model, adapter, answer):
    (adapter / "adapter_model.safetensors").write_bytes(answer)
    assert "is text" in refusal(tmp_path, "invalid_file", model, adapter)


@pytest.mark.parametrize("victim", ["base.gguf", "style/adapter_model.safetensors"])
def test_an_unfinished_download(tmp_path, model, adapter, victim):
    path = tmp_path / victim
    (control := tmp_path / f"{victim}.aria2").touch()
    assert "unfinished download" in refusal(tmp_path, "truncated", model, adapter)
    control.unlink()
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "download it again" in refusal(tmp_path, "truncated", model, adapter)
    path.rename(f"{path}.crdownload")
    assert ".crdownload is an unfinished download" in refusal(tmp_path, "truncated", model, adapter)


def test_an_unfinished_shard(tmp_path, adapter):
    base = hf_folder(tmp_path / "base", shards=2)
    shard = base / "model-00002-of-00002.safetensors"
    shard.rename(f"{shard}.part")
    assert f"{shard}.part is an unfinished" in refusal(tmp_path, "truncated", base, adapter, "out")


def test_model_and_adapter_swapped(tmp_path, model, adapter):
    files = [write_safetensors(tmp_path / "a.safetensors", PAIR), write_torch(tmp_path / "a.pt", PAIR)]
    for given in (adapter, adapter / "adapter_model.safetensors", *files):
        assert f"{given} is an adapter, not a model. If model and adapter were swapped" in refusal(
            tmp_path, "invalid_file", given, model
        )


def test_a_trainers_folder_as_the_model_names_its_last_checkpoint(tmp_path, adapter):
    for step in (90, 1000, 500):
        hf_folder(tmp_path / "run" / f"checkpoint-{step}")
    assert refusal(tmp_path, "invalid_file", tmp_path / "run", adapter, "out").endswith("checkpoint-1000")


def test_big_endian_gguf(tmp_path, model, adapter):
    writer = gguf.GGUFWriter(big := tmp_path / "big.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor(UP, normal(0, 2, 2))
    finish_gguf(writer)
    for inputs, options in (((big, adapter), {}), ((model, big), {}), ((model, adapter), {"imatrix": big})):
        assert "big-endian" in refusal(tmp_path, "unsupported", *inputs, **options)
