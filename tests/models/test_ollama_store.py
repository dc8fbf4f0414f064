"""Ollama's store as files, and an output without a server. tests/oracles has a real one."""

import hashlib
import json
import socket

import pytest

from lorabake import LorabakeError, apply_lora
from lorabake._output.ollama.server import Server
from lorabake._output.ollama.template import find_frame
from support.merging import hf_folder, llama_gguf, refusal, up_adapter


@pytest.fixture(autouse=True)
def closed_port(tmp_path, monkeypatch):
    """The environment names a store in `tmp_path`, and a port of this test's on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{held.getsockname()[1]}")
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
        yield


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


def store_model(folder, path, **layers):
    def stored(kind, content):
        digest = hashlib.sha256(content).hexdigest()
        (folder / "store" / "blobs").mkdir(parents=True, exist_ok=True)
        (folder / "store" / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    manifest = folder / "store" / "manifests" / path
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"config": stored("", b"{}"), "layers": [stored(*one) for one in layers.items()]}))
    return manifest


@pytest.mark.parametrize(
    ("path", "name", "default"),
    [
        ("models.ollama.test/library/tiny/latest", "tiny", "tiny"),
        ("models.ollama.test/me/Tiny/1.5b", "me/tiny:1.5B", "tiny-1.5B"),
        ("example.test/org/tiny/latest", "example.test/org/tiny", "tiny"),
    ],
)
def test_a_name_gives_the_same_merge_as_its_file(tmp_path, monkeypatch, adapter, path, name, default):
    base = llama_gguf(tmp_path / "base.gguf")
    store_model(tmp_path, path, model=base.read_bytes(), template=b"{{ .Prompt }}")
    monkeypatch.chdir(tmp_path)
    output = apply_lora(f"ollama:{name}", adapter).output
    assert output.name == f"{default}-style.gguf"
    assert output.read_bytes() == apply_lora(base, adapter, "file.gguf").output.read_bytes()


def test_what_cannot_be_read_from_the_store(tmp_path, adapter):
    weights, library = llama_gguf(tmp_path / "base.gguf").read_bytes(), "models.ollama.test/library"
    store_model(tmp_path, "example.test/library/tiny/latest", model=weights)
    store_model(tmp_path, f"{library}/adapted/latest", model=weights, adapter=b"lora")
    store_model(tmp_path, f"{library}/remote/latest")
    store_model(tmp_path, f"{library}/damaged/latest").write_text('{"layers": [{"digest": "../../base.gguf"}]}')
    for name, code, words in (
        ("tiny", "not_found", "ollama pull tiny:latest"),
        ("../tiny", "invalid_argument", "ollama:NAME[:TAG]"),
        ("adapted", "unsupported", "merge that adapter too"),
        ("remote", "unsupported", "not one GGUF"),
        ("damaged", "invalid_file", "not a manifest"),
    ):
        assert words in refusal(tmp_path, code, f"ollama:{name}", adapter)
    both = {"model": tmp_path / "base.gguf", "mmproj": "ollama:example.test/library/tiny"}
    assert "no projector" in refusal(tmp_path, "not_found", both, adapter, "out")


def test_an_output_needs_a_gguf_and_a_server(tmp_path, adapter):
    for base, code, words in (
        (hf_folder(tmp_path / "base"), "unsupported", f"convert_hf_to_gguf.py {tmp_path / 'base'} --outfile"),
        (llama_gguf(tmp_path / "base.gguf"), "io_error", "ollama serve"),
    ):
        with pytest.raises(LorabakeError) as caught:
            apply_lora(base, adapter, "ollama:tuned", dry_run=True)
        assert (caught.value.code, words in caught.value.message) == (code, True)


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("", "127.0.0.1:11434"),
        ("0.0.0.0", "127.0.0.1:11434"),
        (' ":8080" ', "127.0.0.1:8080"),
        ("[::]:8080", "::1:8080"),
        ("http://example.test", "example.test:80"),
        ("https://example.test/ollama", "example.test:443"),
    ],
)
def test_the_address_is_read_as_ollama_reads_it(monkeypatch, given, address):
    monkeypatch.setenv("OLLAMA_HOST", given)
    assert Server().address == address  # which connects to nothing


def test_a_template_without_a_system_role_and_with_a_start_token():
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('none') }}{% endif %}"
        "<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}<assistant>"
    )
    frame = find_frame(template, "<s>", "</s>", adds_first_token=True)
    assert frame == ("<user>", "</s><assistant>", "</s><user>", "</s><assistant>", None)
    assert frame.stop == ["</s>"]
