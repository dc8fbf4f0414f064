"""Renames that are refused, as they are on Windows and its shares while a program has one of the files open."""

import errno
import re
from pathlib import Path

import pytest

from support import fault_jobs as jobs
from support import fault_sweep
from support.devices import built
from support.fault_sweep import RENAMES, Fault, read_tree, run, visible


def c_library(root, seed):
    return jobs.c_library(built("csrc/c_api/liblorabake.so"))(root, seed)


@pytest.mark.parametrize(("kind", "position"), [(jobs.file, 1), (jobs.folder, 1), (jobs.split, 4), (c_library, 1)])
def test_rename_is_tried_again(tmp_path, shim, kind, position):
    arguments = jobs.set_up(tmp_path, kind, True)
    root, job = arguments["root"], arguments["job"]
    assert fault_sweep.inject(shim, root, job, Fault(RENAMES, errno.EACCES), position) == ("ok", "")
    written = read_tree(root)
    assert (run(job).code, read_tree(root)) == ("ok", written)


@pytest.mark.parametrize(("kind", "replaces"), [(jobs.file, True), (jobs.folder, False), (c_library, False)])
def test_finished_output_is_kept_until_it_is_moved_as_advised(tmp_path, shim, kind, replaces):
    arguments = jobs.set_up(tmp_path, kind, replaces)
    root, job = arguments["root"], arguments["job"]
    before = read_tree(root)
    outcome = fault_sweep.inject(shim, root, job, Fault(RENAMES, errno.EBUSY, lasts=True), 1)
    assert (outcome.code, visible(read_tree(root))) == ("io_error", before)
    kept, home = map(Path, re.search(r"kept in (.*): close .* into (.*?)\.?$", outcome.message).groups())
    finished = read_tree(kept)

    for again in filter(None, (fault_sweep.as_dry_run(job), job)):
        outcome = run(again)
        assert (outcome.code, "could not move it into place" in outcome.message) == ("output_exists", True)
    assert read_tree(kept) == finished

    (moved,) = [entry.replace(home / entry.name) for entry in kept.iterdir()]
    by_user = visible(read_tree(root))
    moved.rename(tmp_path / "elsewhere")
    assert (run(job).code, read_tree(root)) == ("ok", by_user)
