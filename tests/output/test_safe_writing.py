"""Whatever goes wrong, inputs and earlier outputs are intact and nothing half-written stays."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lorabake import LorabakeError, apply_lora
from lorabake._cli.console import Console
from support import command, fault_jobs, fault_sweep, leftovers
from support.fault_sweep import FLUSHES, RENAMES, Fault
from support.files import lora_pair, normal, read_tensors, write_peft
from support.links import needs_links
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
    split_gguf,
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


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("it takes Linux's LD_PRELOAD, and a C compiler")
    return fault_sweep.build_shim(tmp_path_factory.mktemp("shim"))


def call(tmp_path, job, **options):
    """`run`, in the form that fault_sweep.py takes."""
    return ["apply_lora", {"model": job[0], "adapter": job[1], "output": tmp_path / job[2], **options}]


def run(tmp_path, job, **options):
    return apply_lora(job[0], job[1], tmp_path / job[2], **options)


def test_existing_output_is_replaced_only_on_request(tmp_path, job):
    run(tmp_path, job)
    first = contents(tmp_path)
    assert "overwrite=True" in refusal(tmp_path, "output_exists", *job, strength=2)
    assert "overwrite=True" in refusal(tmp_path, "output_exists", *job, dry_run=True)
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


@pytest.mark.parametrize(("disk", "words"), [("is_full", "0.0 MB free"), ("is_read_only", "not writable")])
@pytest.mark.parametrize("dry_run", [False, True])
def test_full_disk_or_read_only_folder_is_seen_up_front(tmp_path, job, shim, disk, words, dry_run):
    before = contents(tmp_path)
    outcome = fault_sweep.inject(shim, tmp_path, call(tmp_path, job, dry_run=dry_run), **{disk: True})
    assert (outcome.code, words in outcome.message, contents(tmp_path)) == ("io_error", True, before)


def test_error_at_the_flush(tmp_path, job, shim):
    run(tmp_path, job, strength=2)
    before = contents(tmp_path)
    outcome = fault_sweep.inject(shim, tmp_path, call(tmp_path, job, overwrite=True), Fault(FLUSHES, errno.ENOSPC), 2)
    assert (outcome.code, "No space left" in outcome.message, contents(tmp_path)) == ("io_error", True, before)


def test_failure_while_swapping_restores_the_earlier_folder(tmp_path, adapter, shim):
    job = hf_folder(tmp_path / "base", shards=3), adapter, "out"
    run(tmp_path, job, strength=2)
    injected = fault_sweep.sweep(shim, tmp_path, call(tmp_path, job, overwrite=True), ["rename error"])
    assert injected == {"rename error": ["rename"] * 10}


@pytest.mark.parametrize("name", ["out", 'ü"\\😀', os.fsdecode(b"caf\xe9") if sys.platform == "linux" else "é"])
def test_earlier_output_survives_even_a_failed_restoration(tmp_path, adapter, shim, name):
    job = (
        split_gguf(tmp_path, {UP: normal(1, INNER, WIDTH), "x": normal(2, 4)}, 2)[0],
        adapter,
        f"{name}-00001-of-00002.gguf",
    )
    earlier = run(tmp_path, job, strength=2).output.read_bytes()
    before = contents(tmp_path)
    for first_failure in (4, 1):  # of the swap's last rename, and then of the next run's first
        fault = Fault(RENAMES, errno.EIO, lasts=True)
        outcome = fault_sweep.inject(shim, tmp_path, call(tmp_path, job, overwrite=True), fault, first_failure)
        assert outcome.code == "io_error"
        assert not (tmp_path / job[2]).exists()
        assert earlier in contents(tmp_path).values()
    assert_restored_by_a_refused_run(tmp_path, job)
    assert contents(tmp_path) == before


def assert_restored_by_a_refused_run(tmp_path, job):
    with pytest.raises(LorabakeError, match="overwrite=True"):
        run(tmp_path, job)


@pytest.fixture
def half_swapped(tmp_path, adapter):
    """An earlier output whose replacement was cut off after its config had come, and before its weights had."""
    job = hf_folder(tmp_path / "base"), adapter, "out"
    earlier = contents(run(tmp_path, job, strength=2).output)
    leftovers.cut_off_swap(tmp_path / "out", "", ["model.safetensors", "config.json"])
    return job, earlier


def test_dry_run_foresees_the_recovery_and_leaves_it_to_a_real_run(tmp_path, half_swapped):
    job, earlier = half_swapped
    before = contents(tmp_path)
    run(tmp_path, job, dry_run=True, overwrite=True)
    assert contents(tmp_path) == before
    assert "overwrite=True" in refusal(tmp_path, "output_exists", *job, dry_run=True)
    assert_restored_by_a_refused_run(tmp_path, job)
    assert contents(tmp_path / "out") == earlier


def test_dry_run_is_not_refused_for_what_a_killed_run_had_placed(tmp_path, adapter):
    job = hf_folder(tmp_path / "base"), adapter, "out"
    (tmp_path / "out").mkdir()
    leftovers.cut_off_swap(tmp_path / "out", "", ["model.safetensors", "config.json"])
    before = contents(tmp_path)
    run(tmp_path, job, dry_run=True)
    assert contents(tmp_path) == before
    assert set(contents(run(tmp_path, job).output)) == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("leftover", [".lorabake-00000001.partial/new/other.gguf", ".other.gguf.lorabake-part"])
def test_dry_run_counts_a_leftover_as_free_space(tmp_path, job, shim, leftover):
    size = run(tmp_path, job, dry_run=True).bytes_out
    (tmp_path / leftover).parent.mkdir(parents=True, exist_ok=True)
    for written, code in ((size // 2, "io_error"), (size, "ok")):
        (tmp_path / leftover).write_bytes(os.urandom(written))
        before = contents(tmp_path)
        assert fault_sweep.inject(shim, tmp_path, call(tmp_path, job, dry_run=True), is_full=True).code == code
        assert contents(tmp_path) == before
    run(tmp_path, job)
    assert not any(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_recovery_spares_what_the_user_has_put_there_since(tmp_path, half_swapped, name):
    job, earlier = half_swapped
    (tmp_path / "out" / name).write_text("mine")
    for dry_run in (False, True):
        assert ".partial" in refusal(tmp_path, "io_error", *job, overwrite=True, dry_run=dry_run)
    (tmp_path / "out" / name).unlink()
    assert_restored_by_a_refused_run(tmp_path, job)
    assert contents(tmp_path / "out") == earlier


@pytest.mark.parametrize(
    "journal", ["", "[]", '{"../base": {}}', '{"..": {}}', '{"config.json": {"config.json": [1]}}']
)
def test_damaged_journal_moves_nothing(tmp_path, half_swapped, journal):
    next(tmp_path.glob("out/*/journal")).write_text(journal)
    assert "journal is damaged" in refusal(tmp_path, "io_error", *half_swapped[0], overwrite=True)


def test_staging_folder_has_the_name_that_released_versions_lock(tmp_path, job):
    seen = set()
    run(tmp_path, job, progress=lambda _: seen.update(tmp_path.glob(".*/lock")))
    assert seen == {leftovers.staging_folder(tmp_path, job[2]) / "lock"}


def test_leftover_that_holds_an_input_stays(tmp_path, adapter):
    (rescued := tmp_path / ".lorabake-00000001.partial" / "old").mkdir(parents=True)
    base = llama_gguf(rescued / "base.gguf")
    apply_lora(base, adapter, tmp_path / "out.gguf")
    assert UP in read_tensors(base)


@pytest.mark.parametrize("link", [None, pytest.param(os.symlink, marks=needs_links), os.link])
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


@needs_links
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


@pytest.fixture
def documented(tmp_path, adapter):
    """A merge of a folder with side files, which has been run once."""
    (hf_folder(tmp_path / "base") / "extras").mkdir()
    for name in ("README.md", "extras/voices.txt"):
        (tmp_path / "base" / name).write_text("theirs")
    job = tmp_path / "base", adapter, "out"
    run(tmp_path, job, strength=2)
    return job


@pytest.mark.parametrize("name", ["README.md", "extras/voices.txt", "config.json", "notes.txt"])
@pytest.mark.parametrize("are_times_lost", [False, True])
def test_overwrite_spares_an_edited_file_until_it_is_moved_as_advised(tmp_path, documented, name, are_times_lost):
    (tmp_path / "out" / name).write_text("my own")  # as long as theirs
    for path in (tmp_path / "out").rglob("*") if are_times_lost else ():
        os.utime(path, (1e9, 1e9))
    for dry_run in (False, True):
        message = refusal(tmp_path, "output_exists", *documented, overwrite=True, dry_run=dry_run)
        assert f"holds {name}," in message
        assert "move that file out" in message
    (tmp_path / "out" / name).rename(tmp_path / "kept")
    fresh = apply_lora(*documented[:2], tmp_path / "fresh").output
    assert contents(run(tmp_path, documented, overwrite=True).output) == contents(fresh)


def test_overwrite_spares_an_edit_during_the_merge_and_weights_that_are_not_ours(tmp_path, documented, adapter):
    with pytest.raises(LorabakeError, match=r"README\.md, which may have been edited"):
        run(tmp_path, documented, overwrite=True, progress=lambda _: (tmp_path / "out/README.md").write_text("mine"))
    assert (tmp_path / "out/README.md").read_text() == "mine"
    job, shard = (hf_folder(tmp_path / "sharded", shards=2), adapter, "second"), "model-00002-of-00002.safetensors"
    shutil.copyfile(job[0] / shard, run(tmp_path, job).output / shard)
    assert shard in refusal(tmp_path, "output_exists", *job, overwrite=True)


def test_overwrite_replaces_and_drops_files_that_nobody_has_edited(tmp_path, documented):
    (tmp_path / "base/README.md").write_text("a later edition")
    shutil.rmtree(tmp_path / "base/extras")
    fresh = apply_lora(*documented[:2], tmp_path / "fresh").output
    assert contents(run(tmp_path, documented, overwrite=True).output) == contents(fresh)


def test_file_system_without_fsync_or_ftruncate(tmp_path, documented, shim):
    """`pytest --faults` does this for each errno, and for `convert` and the C library."""
    assert (
        fault_sweep.inject(shim, tmp_path, call(tmp_path, documented, overwrite=True), lacks=errno.EINVAL).code == "ok"
    )
    assert contents(tmp_path / "out") == contents(apply_lora(*documented[:2], tmp_path / "fresh").output)


def test_output_that_would_change_what_an_input_opens_as(tmp_path, adapter):
    sharded, (lone, quantized) = hf_folder(tmp_path / "m", shards=2), (tmp_path / "lone", tmp_path / "quantized")
    (hf_folder(lone) / "model.safetensors").rename(lone / "tiny.safetensors")
    quantized.mkdir()
    llama_gguf(quantized / "tiny.gguf")
    renamed = up_adapter(tmp_path / "renamed")[0]
    (renamed / "adapter_model.safetensors").rename(renamed / "last.safetensors")
    for job in (
        (sharded, adapter, "m/model.safetensors"),
        (sharded / "model.safetensors.index.json", adapter, "m/../m/model.safetensors"),
        (lone, adapter, "lone/merged.safetensors"),
        (quantized, adapter, "quantized/merged.gguf"),
        (sharded, renamed, "renamed/merged.safetensors"),
        (sharded, renamed / "last.safetensors", "renamed/merged.safetensors"),
    ):
        assert "would no longer open as" in refusal(tmp_path, "output_exists", *job, overwrite=True)
    converted = command.run("convert", "-m", sharded, "--lora", adapter, "-o", sharded / "model.safetensors")
    assert "would no longer open as" in converted.err
    run(tmp_path, (quantized / "tiny.gguf", adapter, "quantized/merged.gguf"))
    outputs = [
        run(tmp_path, (sharded, adapter, name)).output
        for name in ("m/merged.safetensors", "style/merged.safetensors", "elsewhere.safetensors")
    ]
    assert len({output.read_bytes() for output in outputs}) == 1


def test_output_inside_a_component_of_the_pipeline(tmp_path):
    job = fault_jobs.pipeline(tmp_path, 0)(1, True)[1]
    assert "no longer open" in refusal(tmp_path, "output_exists", job["model"], job["adapter"], "base/transformer/out")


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
        with pytest.raises(LorabakeError, match="nother run is writing") as caught:
            run(tmp_path, job, overwrite=True)
        codes.append(caught.value.code)

    assert run(tmp_path, job, progress=start_another).output.exists()
    assert set(codes) == {"output_exists"}


def test_file_that_appears_during_the_merge_is_not_replaced_and_the_merge_is_kept(tmp_path, job):
    with pytest.raises(LorabakeError, match=r"appeared.*finished output is kept in") as caught:
        run(tmp_path, job, progress=lambda _: (tmp_path / job[2]).write_text("mine"))
    assert (caught.value.code, (tmp_path / job[2]).read_text()) == ("output_exists", "mine")
    (kept,) = tmp_path.glob(".lorabake-*.partial/new")
    assert str(kept) in str(caught.value)
    (tmp_path / "again").mkdir()
    run(tmp_path / "again", job)
    assert contents(kept) == contents(tmp_path / "again")


def test_file_put_into_an_earlier_output_during_the_merge_is_kept(tmp_path, adapter):
    (hf_folder(tmp_path / "base") / "extras").mkdir()
    (tmp_path / "base" / "extras" / "voices.txt").write_text("theirs")
    job = tmp_path / "base", adapter, "out"
    notes = run(tmp_path, job).output / "extras" / "notes.txt"
    with pytest.raises(LorabakeError, match=r"notes\.txt"):
        run(tmp_path, job, overwrite=True, progress=lambda _: notes.write_text("mine"))
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("victim", ["base/model.safetensors", "base/config.json", "style/adapter_model.safetensors"])
@pytest.mark.parametrize("kept_share", [0.5, 1])
def test_input_that_is_written_during_the_merge(tmp_path, adapter, victim, kept_share):
    base = hf_folder(tmp_path / "base")
    content = (tmp_path / victim).read_bytes()
    os.utime(tmp_path / victim, (1e9, 1e9))  # a file system's clock is coarser than this test is long

    def rewrite(event):
        if event.done == 0:
            (tmp_path / victim).write_bytes(content[: int(len(content) * kept_share)])

    with pytest.raises(LorabakeError, match=rf"{Path(victim).name} (changed|became shorter)"):
        apply_lora(base, adapter, tmp_path / "out", progress=rewrite)
    assert {path.name for path in tmp_path.iterdir()} == {"base", "style"}


def test_kill_at_any_point_of_replacing_a_split(tmp_path, shim):
    """`pytest --faults` does this for every fault and every kind of output."""
    arguments = fault_jobs.set_up(tmp_path, fault_jobs.split, replaces=True)
    injected = fault_sweep.sweep(shim, names=["SIGKILL"], **arguments)
    assert injected["SIGKILL"].count("rename") == 4


def test_command_still_stops_after_python_has_dropped_a_signal(tmp_path, job, monkeypatch):
    class Finaliser:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def interrupt_twice(_console, _event):
        Finaliser()
        signal.raise_signal(signal.SIGTERM)

    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: dropped.append(report.exc_type))
    monkeypatch.setattr(Console, "progress", interrupt_twice)
    before = contents(tmp_path)
    assert command.run("-m", job[0], "--lora", job[1], "-o", tmp_path / job[2]).status == 143
    assert (len(dropped), contents(tmp_path)) == (1, before)


def test_killed_run_leaves_no_output_and_the_next_run_clears_up(tmp_path, job):
    before = set(tmp_path.iterdir())
    script = "import os, sys, lorabake; lorabake.apply_lora(*sys.argv[1:], progress=lambda _: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", script, *job[:2], tmp_path / "killed"], check=False).returncode == 9
    assert [path.suffix for path in set(tmp_path.iterdir()) - before] == [".partial"]
    output = run(tmp_path, job).output
    assert set(tmp_path.iterdir()) == before | {output}
