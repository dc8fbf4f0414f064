"""Outputs whose files a program has open, which only Windows minds. `pytest --faults` refuses renames elsewhere."""

import ctypes
import stat
import sys
import threading
from contextlib import contextmanager

import pytest

from lorabake import LorabakeError, apply_lora
from support import leftovers
from support.merging import contents, hf_folder, llama_gguf, refusal, up_adapter

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="other systems replace open files")


@pytest.fixture
def job(tmp_path):
    return llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "style")[0]


@pytest.fixture
def output(tmp_path, job):
    """An earlier one, of another strength."""
    return apply_lora(*job, tmp_path / "out.gguf", strength=2).output


@pytest.fixture
def expected(tmp_path, job):
    return apply_lora(*job, tmp_path / "expected.gguf").output.read_bytes()


@contextmanager
def mapped_without_a_handle(path):
    """Yields the address. Python's `mmap` would keep a handle."""
    import _winapi
    import msvcrt

    with path.open("rb") as file:
        mapping = _winapi.CreateFileMapping(msvcrt.get_osfhandle(file.fileno()), 0, _winapi.PAGE_READONLY, 0, 0, "")
        address = _winapi.MapViewOfFile(mapping, _winapi.FILE_MAP_READ, 0, 0, 0)
        _winapi.CloseHandle(mapping)
    try:
        yield address
    finally:
        ctypes.windll.kernel32.UnmapViewOfFile(ctypes.c_void_p(address))


def fail(event):
    raise AssertionError(f"the merge has begun: {event}")


@on_windows
def test_open_target_is_refused_before_the_merge(tmp_path, job, output, expected):
    with output.open("rb"):
        assert "close that program" in refusal(tmp_path, "io_error", *job, overwrite=True, progress=fail)
    assert apply_lora(*job, output, overwrite=True).output.read_bytes() == expected


@on_windows
def test_open_file_in_a_folder_is_refused_in_a_dry_run(tmp_path, job):
    base = hf_folder(tmp_path / "base")
    with (apply_lora(base, job[1], tmp_path / "out").output / "config.json").open():
        assert "config.json cannot" in refusal(tmp_path, "io_error", base, job[1], "out", overwrite=True, dry_run=True)


@on_windows
def test_read_only_target_is_refused_before_the_merge(tmp_path, job, output, expected):
    output.chmod(stat.S_IREAD)
    assert "make it writable" in refusal(tmp_path, "io_error", *job, overwrite=True, progress=fail)
    output.chmod(stat.S_IREAD | stat.S_IWRITE)
    assert apply_lora(*job, output, overwrite=True).output.read_bytes() == expected


@on_windows
def test_target_that_is_opened_for_a_moment_is_replaced(job, output, expected):
    def scan(event):
        if event.done == 0:
            threading.Timer(0.3, output.open("rb").close).start()

    assert apply_lora(*job, output, overwrite=True, progress=scan).output.read_bytes() == expected


@on_windows
def test_target_that_is_mapped_without_a_handle_is_replaced(job, output, expected):
    """That is how llama.cpp holds a model."""
    earlier = output.read_bytes()
    with mapped_without_a_handle(output) as address:
        assert apply_lora(*job, output, overwrite=True).output.read_bytes() == expected
        assert ctypes.string_at(address, len(earlier)) == earlier


@on_windows
def test_finished_output_is_kept_if_the_target_is_opened_meanwhile(tmp_path, job, output, expected):
    earlier, files = output.read_bytes(), []
    with pytest.raises(LorabakeError, match="finished output is kept in") as caught:
        apply_lora(*job, output, overwrite=True, progress=lambda _: files.append(output.open("rb")))
    for file in files:
        file.close()
    kept = leftovers.staging_folder(tmp_path, output.name) / "new"
    assert str(kept) in caught.value.message
    assert (output.read_bytes(), contents(kept)) == (earlier, {output.name: expected})


def test_kept_output_outlasts_other_runs_until_it_is_moved(tmp_path, job):
    staging = leftovers.staging_folder(tmp_path, "out.gguf")
    for name in ("new", "finished"):
        (staging / name).mkdir(parents=True)
    (staging / "lock").touch()
    (kept := staging / "new" / "out.gguf").write_text("an hour's work")
    apply_lora(*job, tmp_path / "other.gguf")
    for dry_run in (False, True):
        assert str(staging) in refusal(tmp_path, "output_exists", *job, overwrite=True, dry_run=dry_run)
    kept.rename(tmp_path / "rescued")
    apply_lora(*job, tmp_path / "out.gguf")
    assert not staging.exists()
