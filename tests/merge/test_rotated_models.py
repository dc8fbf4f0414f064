"""A GGUF whose weights lie in a rotated basis has an ordinary one's names and shapes, so every route must look.

The C library's refusal is in native/test_c_refusals.py.
"""

import pytest

from lorabake import LorabakeError, Switcher
from support.command import run
from support.files import normal, write_gguf
from support.merging import LLAMA_METADATA, contents, llama_gguf, up_adapter
from support.resident import assert_refused, load

ROTATION = {"prism.hadamard.block_size": 64}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama_gguf(tmp_path / "plain.gguf")
    llama_gguf(tmp_path / "rotated.gguf", **ROTATION)
    llama_gguf(tmp_path / "novel.gguf", architecture="novel", **ROTATION)
    write_gguf(tmp_path / "tower.gguf", {"v.blk.0.attn_q.weight": normal(0, 8, 8)}, "clip", ROTATION)
    (tmp_path / "map.json").write_text('{"version": 1}')
    up_adapter(tmp_path / "style")


@pytest.mark.parametrize(
    "command",
    [
        "-m rotated.gguf --lora style",
        "-m rotated.gguf --lora style --dry-run --skip-unmatched --type f16",
        "-m novel.gguf --lora style --name-map map.json",
        "-m plain.gguf --mmproj tower.gguf --lora style",
        "--diffusion-model rotated.gguf --lora style",
        "verify -m rotated.gguf --lora style --merged plain.gguf",
        "inspect style -m rotated.gguf",
        "convert -m rotated.gguf --lora style",
        "layout -m rotated.gguf",
    ],
)
def test_every_command_refuses(command, tmp_path):
    before, outcome = contents(tmp_path), run(*command.split(), "--json")
    assert (outcome.status, outcome.json["error"]["code"]) == (1, "unsupported")
    assert "Hadamard" in outcome.err
    assert contents(tmp_path) == before


def test_inspecting_the_model_alone_warns():
    assert "Hadamard" in run("inspect", "rotated.gguf", "--json").json["warnings"][0]


def test_weights_in_memory_are_refused_by_their_metadata_or_their_file(tmp_path):
    weights, metadata = load(tmp_path / "rotated.gguf"), {"general.architecture": "llama", **LLAMA_METADATA}
    assert_refused(weights, "style", "unsupported", "Hadamard", metadata=metadata | ROTATION)
    for options in ({"metadata": ROTATION}, {"base": "rotated.gguf"}, {"base": "rotated.gguf", "metadata": metadata}):
        with pytest.raises(LorabakeError, match="Hadamard"):
            Switcher(weights, **options)
