"""No input stays open after a call: on Windows, a trainer could not save over it."""

import gc
import os
import shutil
import sys
from contextlib import suppress

import pytest

from lorabake import LorabakeError, Switcher, _core, apply_in_place, apply_lora, apply_to_copy, verify
from support import command
from support.merging import gguf_metadata, llama_gguf, up_adapter
from support.resident import load


def open_files(folder):
    """The names of the files below `folder` that this process has open."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    if sys.platform == "win32":
        return {path.name for path in files if not can_be_saved_over(path)}
    held = []
    for descriptor in os.listdir("/dev/fd"):  # noqa: PTH208
        with suppress(OSError):  # the listing's own
            held.append(os.fstat(int(descriptor)))
    return {path.name for path in files if any(os.path.samestat(path.stat(), status) for status in held)}


def can_be_saved_over(path):
    copy = shutil.copy2(path, path.with_suffix(".next"))
    try:
        copy.replace(path)
    except PermissionError:
        copy.unlink()
        return False
    return True


def cancel(_event):
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def without_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def base(tmp_path):
    return llama_gguf(tmp_path / "base.gguf")


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


def test_after_calls_that_succeed(tmp_path, base, adapter):
    weights = load(base)
    merged = tmp_path / "out.gguf"
    results = [
        apply_lora(base, adapter, merged),
        verify(base, adapter, merged),
        apply_in_place(weights, adapter, metadata=gguf_metadata(base)),
        command.succeed("inspect", adapter),
        command.succeed("convert", "-m", base, "--lora", adapter, "-o", tmp_path / "converted.gguf"),
    ]
    assert not open_files(tmp_path), results


@pytest.mark.parametrize(
    "call",
    [
        lambda base, adapter: apply_lora(base, adapter, base.with_name("out.gguf"), progress=cancel),
        lambda base, adapter: verify(base, adapter, base, progress=cancel),
        lambda base, adapter: apply_in_place(load(base), adapter, metadata=gguf_metadata(base), progress=cancel),
        lambda base, adapter: apply_to_copy(load(base), adapter, metadata=gguf_metadata(base), progress=cancel),
        lambda base, adapter: apply_lora(base, adapter, base, overwrite=True),
        lambda base, _: Switcher({"x": "no array"}, base=base),
    ],
    ids=["apply_lora", "verify", "apply_in_place", "apply_to_copy", "refusal", "Switcher"],
)
def test_while_the_exception_of_a_call_is_kept(tmp_path, base, adapter, call):
    with pytest.raises((KeyboardInterrupt, LorabakeError)) as caught:
        call(base, adapter)
    assert not open_files(tmp_path), caught


def test_a_switcher_holds_only_its_base_and_only_until_it_is_closed(tmp_path, base, adapter):
    with Switcher(load(base), base=base) as switcher:
        for strength in (1, 2):  # the second reads the remembered adapter
            switcher.set(adapter, strength=strength)
        assert open_files(tmp_path) == {"base.gguf"}
        with pytest.raises(KeyboardInterrupt) as caught:
            switcher.set(adapter, progress=cancel)
        assert open_files(tmp_path) == {"base.gguf"}
    assert not open_files(tmp_path), caught


def test_a_closed_file_is_read_again_only_if_it_is_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "other"):
        (tmp_path / name).write_text(name)
        os.utime(name, (1e9, 1e9))
    source, group = _core.Source.file("first"), _core.SourceGroup()
    group.add(source)
    group.close()
    monkeypatch.chdir(tmp_path.parent)
    assert source.read(0, 5) == b"first"
    group.close()
    (tmp_path / "other").replace(tmp_path / "first")
    with pytest.raises(LorabakeError, match="first changed"):
        source.read(0, 5)
