"""Each fault at every file-system call that it can meet. support/fault_sweep.py has the faults and what must hold."""

import errno
import os
import re

import pytest

from support import fault_jobs as jobs
from support import fault_sweep
from support.devices import built

DISK = ["full disk", "read-only", "no locks"]
HICCUPS = ["short transfer", "EINTR"]
INTERRUPTS = ["SIGINT while writing", "SIGINT again and again"]


def c_library(root, seed):
    return jobs.c_library(built("csrc/c_api/liblorabake.so"))(root, seed)


# The kinds share most of their code, so each takes the faults that meet what is its own.
CASES = [
    (jobs.file, False, ["full disk", "SIGKILL", "rival"]),
    (jobs.file, True, ["error", *DISK, *HICCUPS, "SIGINT", "SIGTERM", "SIGKILL"]),
    (jobs.split, False, ["write error", "SIGKILL"]),
    (jobs.split, True, [*DISK, *INTERRUPTS, "rival"]),  # test_safe_writing.py kills this one
    (jobs.folder, False, ["write error", "SIGKILL", "rival"]),
    (jobs.folder, True, ["error", "full disk", "SIGKILL"]),
    (jobs.several_models, True, ["write error", "SIGKILL"]),
    (jobs.pipeline, True, ["write error", "SIGKILL"]),
    (jobs.conversion, True, ["error", "full disk", "SIGTERM", "SIGKILL"]),
    (jobs.layout, True, ["write error", "full disk", "SIGKILL"]),
    (jobs.chart, True, ["full disk"]),
    (c_library, False, ["error", *DISK, "SIGKILL", "rival"]),
    (c_library, True, ["error", *DISK, *HICCUPS, "SIGKILL", "rival"]),
]


@pytest.mark.parametrize(
    ("kind", "replaces", "names"),
    CASES,
    ids=[f"{kind.__name__}-{'replacing' if replaces else 'new'}" for kind, replaces, _ in CASES],
)
def test_fault_at_every_call(tmp_path, sweep, kind, replaces, names):
    sweep(names, **jobs.set_up(tmp_path, kind, replaces))


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("c_is_rival", [False, True])
def test_rival_from_the_other_front_end_at_every_call(tmp_path, sweep, replaces, c_is_rival):
    arguments = jobs.set_up(tmp_path, c_library, replaces)
    changed = "job" if c_is_rival else "rival"
    arguments[changed] = jobs.through_python(arguments[changed])
    sweep(["rival"], **arguments)


def test_fault_while_recovering_from_a_kill(tmp_path, sweep):
    """Renames 1 and 2 take the earlier parts away, and 3 brings the first new one."""
    sweep(["write error", "SIGKILL"], killed_at=4, **jobs.set_up(tmp_path, jobs.split, True))


@pytest.mark.parametrize(
    ("kind", "victim", "changes"),
    [
        (jobs.file, "base.gguf", ["truncated", "overwritten"]),
        (jobs.file, "style/adapter_model.safetensors", ["replaced"]),
        (jobs.folder, "base/merges.txt", ["truncated"]),
        (jobs.conversion, "style/adapter_model.safetensors", ["overwritten"]),
        (c_library, "base.gguf", ["truncated", "overwritten", "replaced"]),
    ],
)
def test_input_that_changes_at_any_moment(tmp_path, sweep, kind, victim, changes):
    sweep([f"input {change}" for change in changes], **jobs.set_up(tmp_path, kind, True, victim))


@pytest.mark.parametrize("kind", [jobs.file, c_library])
@pytest.mark.parametrize("link", [None, os.symlink])
def test_no_error_turns_a_refusal_into_a_replacement(tmp_path, sweep, kind, link):
    """Without a link, the output exists and must not be replaced. With one, it is the model, and --force is given."""
    arguments = jobs.set_up(tmp_path, kind, False)
    output = arguments["root"] / "out.gguf"
    if link:
        link(arguments["root"] / "base.gguf", output)
        arguments["job"] = kind(arguments["root"], 0)(1, True)
    else:
        output.write_text("earlier")
    sweep(["error"], is_refused=True, **arguments)


@pytest.mark.parametrize("kind", [jobs.conversion, c_library])
def test_full_disk_is_seen_before_anything_is_written(tmp_path, shim, kind):
    injected = fault_sweep.sweep(shim, names=["full disk"], is_full=True, **jobs.set_up(tmp_path, kind, True))
    assert injected == {"full disk": []}


@pytest.mark.parametrize(("kind", "files"), [(jobs.split, 2), (c_library, 1)])
def test_data_is_flushed_before_it_is_renamed_and_the_name_after(tmp_path, sweep, kind, files):
    calls = sweep(["write error"], **jobs.set_up(tmp_path, kind, True))["write error"]
    order = "".join({"fsync": "F", "rename": "R"}.get(call, "W" * ("write" in call)) for call in calls)
    assert re.fullmatch(rf"(W*F){{{files},}}R+F", order), order


@pytest.mark.parametrize("cause", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.parametrize("kind", [jobs.split, jobs.conversion, c_library])
def test_file_system_without_fsync_or_ftruncate(tmp_path, shim, kind, cause):
    arguments = jobs.set_up(tmp_path, kind, True)
    root, job = arguments["root"], arguments["job"]
    assert fault_sweep.inject(shim, root, job, lacks=cause) == ("ok", "")
    written = fault_sweep.read_tree(root)
    assert (fault_sweep.run(job).code, fault_sweep.read_tree(root)) == ("ok", written)


def test_fault_while_a_file_of_the_earlier_output_is_dropped(tmp_path, sweep):
    """The sweep restores files without their times, so the dropped file is told by the base's copy."""
    arguments = jobs.set_up(tmp_path, jobs.folder, True)
    (tokenizer := arguments["root"] / "tokenizer").mkdir()
    (tokenizer / "tokenizer.json").write_text("{}")
    job = [*arguments["job"], "--tokenizer-from", str(tokenizer)]
    sweep(["write error", "SIGKILL"], root=arguments["root"], job=job)
