"""Whatever goes wrong, inputs and earlier outputs are intact and nothing half-written stays."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lorabake import LorabakeError, apply_lora
from support.files import lora_pair, read_tensors, write_peft
from support.merging import (
    HF_DOWN,
    HF_UP,
    INNER,
    UP,
    WIDTH,
    contents,
    hf_folder,
    hf_tensors,
    llama_gguf,
    refusal,
    up_adapter,
)


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


@pytest.fixture(params=["file", "folder"])
def job(request, tmp_path, adapter):
    """Model, adapter and the output's name."""
    if request.param == "file":
        return llama_gguf(tmp_path / "base.gguf"), adapter, "out.gguf"
    return hf_folder(tmp_path / "base", shards=3), adapter, "out"


def run(tmp_path, job, **options):
    return apply_lora(job[0], job[1], tmp_path / job[2], **options)


def test_existing_output_is_replaced_only_on_request(tmp_path, job):
    run(tmp_path, job)
    first = contents(tmp_path)
    assert "--force" in refusal(tmp_path, "output_exists", *job, strength=2)
    assert "--force" in refusal(tmp_path, "output_exists", *job, dry_run=True)
    run(tmp_path, job, strength=2, overwrite=True)
    assert contents(tmp_path).keys() == first.keys()
    assert contents(tmp_path) != first


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, BrokenPipeError])
@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_exception_from_progress_cancels_and_comes_back_unchanged(tmp_path, job, error, has_earlier_output):
    def cancel(event):
        raise error

    if has_earlier_output:
        run(tmp_path, job, strength=2)
    before = contents(tmp_path)
    with pytest.raises(error):
        run(tmp_path, job, progress=cancel, overwrite=True)
    assert contents(tmp_path) == before


def test_failure_in_the_last_shard_leaves_no_folder(tmp_path):
    base = hf_folder(tmp_path / "base", shards=3, tensors={k: v.astype(np.float16) for k, v in hf_tensors().items()})
    tensors = lora_pair(HF_DOWN, WIDTH, INNER)[0] | lora_pair(HF_UP, INNER, WIDTH, deviation=1000)[0]
    assert "up_proj" in refusal(tmp_path, "overflow", base, write_peft(tmp_path / "huge", tensors, r=4), "out")


def test_full_disk_is_seen_up_front(tmp_path, job, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "0.1 MB free" in refusal(tmp_path, "io_error", *job)


def test_error_at_the_flush(tmp_path, job, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(tmp_path, job, strength=2)
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in refusal(tmp_path, "io_error", *job, overwrite=True)


@pytest.mark.parametrize("failing_move", range(10))
def test_failure_while_swapping_restores_the_earlier_folder(tmp_path, adapter, monkeypatch, failing_move):
    job = hf_folder(tmp_path / "base", shards=3), adapter, "out"
    run(tmp_path, job, strength=2)
    rename, moves = Path.rename, iter(range(100))

    def flaky(source, target):
        if target.name != "lock" and next(moves) == failing_move:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", flaky)
    refusal(tmp_path, "io_error", *job, overwrite=True)


def test_earlier_output_survives_even_a_failed_restoration(tmp_path, adapter, monkeypatch):
    job = hf_folder(tmp_path / "base"), adapter, "out"
    earlier = (run(tmp_path, job, strength=2).output / "model.safetensors").read_bytes()
    rename = Path.rename

    def only_into_staging(source, target):
        if target.parent.name == "out":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", only_into_staging)
    for _ in range(2):
        with pytest.raises(LorabakeError):
            run(tmp_path, job, overwrite=True)
        assert earlier in contents(tmp_path).values()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("victim", ["base.gguf", "style/adapter_model.safetensors", "style/adapter_config.json"])
def test_output_that_is_an_input(tmp_path, adapter, link, victim):
    base = llama_gguf(tmp_path / "base.gguf")
    if link:
        link(tmp_path / victim, tmp_path / "link.gguf")
    elif victim.endswith(".safetensors"):
        base = hf_folder(tmp_path / "base")
    output = "link.gguf" if link else victim
    assert "inputs are never changed" in refusal(tmp_path, "output_exists", base, adapter, output, overwrite=True)


def test_output_folder_that_is_or_holds_an_input(tmp_path, adapter):
    merged = apply_lora(hf_folder(tmp_path / "base"), adapter, tmp_path / "merged").output
    assert "is the input" in refusal(tmp_path, "output_exists", merged, adapter, "merged", overwrite=True)
    assert "holds the input" in refusal(tmp_path, "output_exists", merged, adapter, ".", overwrite=True)
    message = refusal(tmp_path, "output_exists", merged, adapter, "merged/model.safetensors", overwrite=True)
    assert "is the input" in message


def test_overwrite_replaces_a_link_and_not_what_it_points_to(tmp_path, adapter):
    (tmp_path / "blob").write_text("someone else's")
    (tmp_path / "out.gguf").symlink_to("blob")
    output = apply_lora(llama_gguf(tmp_path / "base.gguf"), adapter, tmp_path / "out.gguf", overwrite=True).output
    assert UP in read_tensors(output)
    assert (tmp_path / "blob").read_text() == "someone else's"


def test_overwrite_spares_a_folder_that_is_not_just_an_earlier_output(tmp_path, adapter):
    base = hf_folder(tmp_path / "base")
    hf_folder(tmp_path / "download")
    assert "not an earlier output" in refusal(tmp_path, "output_exists", base, adapter, "download", overwrite=True)
    (apply_lora(base, adapter, tmp_path / "out").output / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal(tmp_path, "output_exists", base, adapter, "out", overwrite=True)
    (tmp_path / "file").write_text("mine")
    assert "not a folder" in refusal(tmp_path, "output_exists", base, adapter, "file", overwrite=True)


def test_empty_folder_is_filled_in_place(tmp_path, adapter):
    (tmp_path / "out").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    output = apply_lora(hf_folder(tmp_path / "base"), adapter, tmp_path / "out").output
    assert (output.stat().st_ino, set(contents(output))) == (inode, {"config.json", "model.safetensors"})


def test_missing_parent_folder(tmp_path, job):
    assert "nowhere does not exist" in refusal(tmp_path, "not_found", job[0], job[1], f"nowhere/{job[2]}")


def test_second_run_for_one_output_is_refused_and_the_first_completes(tmp_path, job):
    codes = []

    def start_another(event):
        with pytest.raises(LorabakeError, match="Another run") as caught:
            run(tmp_path, job, overwrite=True)
        codes.append(caught.value.code)

    assert run(tmp_path, job, progress=start_another).output.exists()
    assert set(codes) == {"output_exists"}


def test_file_that_appears_during_the_merge_is_not_replaced(tmp_path, job):
    with pytest.raises(LorabakeError, match="appeared"):
        run(tmp_path, job, progress=lambda _: (tmp_path / job[2]).write_text("mine"))
    assert (tmp_path / job[2]).read_text() == "mine"


def test_killed_run_leaves_no_output_and_the_next_run_clears_up(tmp_path, job):
    before = set(tmp_path.iterdir())
    script = "import os, sys, lorabake; lorabake.apply_lora(*sys.argv[1:], progress=lambda _: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", script, *job[:2], tmp_path / "killed"], check=False).returncode == 9
    assert [path.suffix for path in set(tmp_path.iterdir()) - before] == [".partial"]
    output = run(tmp_path, job).output
    assert set(tmp_path.iterdir()) == before | {output}
