"""The C library's own reading and writing of files, for cross.sh, which puts the library beside the Python module.

tests/native covers far more, but needs Linux and the sanitizers.
"""

import os
from pathlib import Path

import pytest

import lorabake
from support.c_library import Library
from support.diffusion_adapters import kohya_pair
from support.files import kept, normal, read_tensors, write_gguf, write_safetensors
from support.merging import contents

SHAPE = (256, 512)
PAIR, CHANGE = kohya_pair("layer", SHAPE)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "modèles 墨"
    folder.mkdir()
    write_gguf(folder / "base ü.gguf", {"layer.weight": (normal(1, *SHAPE), "Q4_K"), "other": normal(2, 5)}, None)
    write_safetensors(folder / "墨.safetensors", PAIR)
    return folder


def write(folder, name, **options):
    (path,) = Path(lorabake.__file__).parent.glob("liblorabake.*")
    Library(path).merge(folder / "base ü.gguf", [(folder / "墨.safetensors", 1.0)], output=folder / name, **options)


def assert_refused(code, folder, name, **options):
    before = contents(folder)
    with pytest.raises(lorabake.LorabakeError) as caught:
        write(folder, name, **options)
    assert caught.value.code == code, caught.value.message
    assert contents(folder) == before


def test_the_output_holds_the_change_and_has_pythons_bytes(folder):
    before = set(contents(folder))
    write(folder, "é.gguf", threads=3)
    assert set(contents(folder)) == before | {"é.gguf"}
    report = lorabake.apply_lora(folder / "base ü.gguf", folder / "墨.safetensors", folder / "python.gguf")
    base, ours, pythons = map(read_tensors, (folder / "base ü.gguf", folder / "é.gguf", report.output))
    assert kept(base["layer.weight"].values, ours["layer.weight"].values, CHANGE) == pytest.approx(1, abs=0.05)
    assert [stored.data for stored in ours.values()] == [stored.data for stored in pythons.values()]


def test_an_earlier_output_is_replaced_only_on_request_and_by_a_whole_file(folder):
    (folder / "out.gguf").write_bytes(b"earlier")
    assert_refused("output_exists", folder, "out.gguf")
    assert_refused("cancelled", folder, "out.gguf", overwrite=True, cancels_at=1)
    write(folder, "out.gguf", overwrite=True)
    assert (folder / "out.gguf").stat().st_size == (folder / "base ü.gguf").stat().st_size


def test_an_input_is_never_replaced(folder):
    os.link(folder / "base ü.gguf", folder / "link.gguf")
    for name in ("base ü.gguf", "墨.safetensors", "link.gguf"):
        assert_refused("output_exists", folder, name, overwrite=True)


def test_a_missing_folder_and_a_folder_for_a_file(folder):
    (folder / "inner").mkdir()
    assert_refused("not_found", folder, "missing/out.gguf")
    assert_refused("output_exists", folder, "inner", overwrite=True)


def test_what_killed_runs_left_is_cleared(folder):
    before = set(contents(folder))
    for name in ("out.gguf", "other.gguf"):
        (folder / f".{name}.lorabake-part").write_bytes(b"half")
    write(folder, "out.gguf")
    assert set(contents(folder)) == before | {"out.gguf"}
