"""Runs one job again and again, with a fault at its first file-system call, then at its second, and so on.

`sweep` starts this module as a process with fault_shim.c preloaded. That process checks what each run
left, and forks for those that a signal would end. `inject` does the same for a single run.
A job is a command line, `["apply_lora", ARGUMENTS]`, or `["merge_write", LIBRARY, ARGUMENTS]`.
"""

import contextlib
import ctypes as c
import errno
import io
import json
import mmap
import os
import re
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import lorabake
from lorabake.cli import main
from support.c_library import Library

LOOKS, READS, WRITES, CREATES, RENAMES, REMOVES, FLUSHES, LOCKS = (1 << bit for bit in range(8))
CHANGES = WRITES | CREATES | RENAMES | REMOVES
ALL = 255
_SECONDS_FOR_A_RUN = 60  # against hangs
_FILE_SYSTEM_CODES = {"io_error", "not_found", "truncated", "output_exists", "invalid_file", "invalid_config"}


class Fault(NamedTuple):
    kinds: int  # of call
    error: int = 0
    signal: int = 0
    lasts: bool = False
    meanwhile: str = ""  # the method of `Sweep` that runs while the process is stopped


def faults():
    return {
        "error": Fault(ALL, errno.EIO),
        "write error": Fault(CHANGES | FLUSHES, errno.EIO),
        "rename error": Fault(RENAMES, errno.EIO),
        "full disk": Fault(WRITES | CREATES | FLUSHES, errno.ENOSPC, lasts=True),
        "read-only": Fault(CHANGES, errno.EROFS, lasts=True),
        "no locks": Fault(LOCKS, errno.ENOLCK, lasts=True),
        "short transfer": Fault(READS | WRITES),
        "EINTR": Fault(READS | WRITES, errno.EINTR),
        "SIGINT": Fault(ALL, signal=signal.SIGINT),
        "SIGINT while writing": Fault(CHANGES | FLUSHES | LOCKS, signal=signal.SIGINT),
        "SIGINT again and again": Fault(CHANGES, signal=signal.SIGINT, lasts=True),
        "SIGTERM": Fault(CHANGES | FLUSHES | LOCKS, signal=signal.SIGTERM),
        # A kill before a call that changes nothing leaves the same as one before the next that does.
        "SIGKILL": Fault(CHANGES, signal=signal.SIGKILL),
        "rival": Fault(CREATES | RENAMES | REMOVES | LOCKS, signal=signal.SIGSTOP, meanwhile="run_rival"),
        "input truncated": Fault(READS | WRITES, signal=signal.SIGSTOP, meanwhile="truncate_input"),
        "input overwritten": Fault(READS | WRITES, signal=signal.SIGSTOP, meanwhile="overwrite_input"),
        "input replaced": Fault(READS | WRITES, signal=signal.SIGSTOP, meanwhile="replace_input"),
    }


class Plan(c.Structure):
    _fields_ = (
        ("root", c.c_char * 4096),
        *((name, c.c_int) for name in ("kinds", "position", "lasts", "error", "signal")),
        *((name, c.c_int) for name in ("is_full", "is_read_only", "lacks", "count")),
        ("calls", c.c_char * 24 * 4096),
    )


def build_shim(folder):
    source, shim = Path(__file__).with_name("fault_shim.c"), folder / "fault_shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", shim, "-ldl"], check=True)
    return shim


def sweep(shim, root, job, names, **options):
    """For each fault's name, the calls that it was injected at. `root` holds the inputs, and the job writes in it."""
    return _preloaded(shim, root=root, job=job, names=names, **options)


def inject(shim, root, job, fault=None, position=0, **disk):
    """The outcome of one run that meets `fault` at its call number `position`, on a disk that `Injector` describes."""
    return Outcome(*_preloaded(shim, root=root, job=job, once=[fault or Fault(0), position], **disk))


def _preloaded(shim, **arguments):
    request = json.dumps(arguments, default=os.fspath)
    search = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"LD_PRELOAD": str(shim), "PYTHONPATH": search, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, input=request, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Outcome(NamedTuple):
    code: str  # "ok", "killed", an error's code, or "crash"
    message: str = ""


def run(job):
    try:
        if job[0] == "apply_lora":
            lorabake.apply_lora(**job[1])
        elif job[0] == "merge_write":
            Library(job[1]).merge(**job[2])
        else:
            with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
                status = main([*job, "--json"])
            if status != 0:
                return Outcome(**json.loads(out.getvalue())["error"])
    except lorabake.LorabakeError as error:
        return Outcome(error.code, error.message)
    except KeyboardInterrupt:
        return Outcome("cancelled")
    except Exception:
        return Outcome("crash", traceback.format_exc())
    return Outcome("ok")


def as_dry_run(job):
    """None for a job that has no such form."""
    if job[0] == "apply_lora":
        return [job[0], job[1] | {"dry_run": True}]
    return [*job, "--dry-run"] if job[0] == "-m" else None


def read_tree(folder, prefix=""):
    """Every file with its bytes, and every folder with None. A folder comes before its contents."""
    tree = {}
    for entry in os.scandir(folder):
        if entry.is_dir():
            tree |= {prefix + entry.name: None, **read_tree(entry.path, f"{prefix}{entry.name}/")}
        else:
            with open(entry.path, "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
                tree[prefix + entry.name] = file.read()
    return tree


def visible(tree):
    return {name: data for name, data in tree.items() if ".lorabake-" not in name}


def difference(tree, expected):
    return sorted(name for name in tree.keys() | expected.keys() if tree.get(name, 0) != expected.get(name, 0))


class Injector:
    """Runs `job` under the shim. The disk below `root` may say that it is full, or read-only.

    If it `lacks` fsync and ftruncate, that is the errno with which it answers them.
    """

    def __init__(self, root, job, is_full=False, is_read_only=False, lacks=0):
        self.root, self.job = Path(root), job
        self.plan = Plan.from_buffer(mmap.mmap(-1, c.sizeof(Plan)))
        self.plan.root, self.plan.is_full, self.plan.is_read_only = os.fsencode(root), is_full, is_read_only
        self.plan.lacks = lacks
        self.shim = c.CDLL(None)

    def run_with(self, fault, position):
        plan = self.plan
        plan.kinds, plan.error, plan.signal, plan.lasts = fault[:4]
        plan.position, plan.count = position, 0
        # Forking doubles the time. Without it, a lock or a file that a failed run keeps open shows too.
        return self.run_here() if fault.signal in (0, signal.SIGINT) else self.run_in_child(fault)

    def run_here(self):
        signal.alarm(_SECONDS_FOR_A_RUN)
        self.shim.follow_plan(c.byref(self.plan))
        try:
            return run(self.job)
        finally:
            self.shim.follow_plan(None)

    def run_in_child(self, fault):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writing, json.dumps(self.run_here()).encode())
            finally:
                os._exit(0)
        os.close(writing)
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            try:
                getattr(self, fault.meanwhile)()
            finally:
                os.kill(child, signal.SIGCONT)
        with os.fdopen(reading) as pipe:
            if not os.WIFSIGNALED(status):
                return Outcome(*json.loads(pipe.read()))
        return Outcome("killed" if os.WTERMSIG(status) == fault.signal else "crash", str(status))


class Sweep(Injector):
    """`job` starts from what is in `root`, or from what a kill before its rename number `killed_at` leaves.

    `rival` is a job that writes other bytes to the same place. `victim` is an input, and a file to take its place.
    """

    def __init__(self, root, job, rival=None, victim=None, killed_at=None, is_full=False):
        super().__init__(root, job, is_full)
        self.rival, self.killed_at = rival, killed_at
        self.victim, self.substitute = victim and Path(victim[0]), victim and Path(victim[1]).read_bytes()
        self.before = read_tree(root)
        self.first = run(job)  # this also imports what the children need
        self.after = read_tree(root)
        self.restore(self.before)
        self.run_with(Fault(RENAMES), 0)
        self.is_one_rename = self.plan.count == 1
        self.restore(self.before)

    def all_positions(self, name):
        fault = faults()[name]
        self.fault, self.other = fault, None
        if fault.meanwhile:  # the other output that would be right
            getattr(self, fault.meanwhile)()
            if fault.meanwhile != "run_rival":
                run(self.job)
            self.other = read_tree(self.root)
        self.prepare()
        self.run_with(fault, 0)
        calls = [self.plan.calls[index].value.decode() for index in range(self.plan.count)]
        injected = []
        for position, call in enumerate(calls, 1):
            self.prepare()
            outcome = self.run_with(fault, position)
            injected += [call] * (self.plan.count >= position)
            try:
                self.check(name, outcome)
            except AssertionError as error:
                raise AssertionError(
                    f"{name} at call {position} of {len(calls)} ({call}) gave {outcome}: {error}"
                ) from None
        self.restore(self.before)
        return injected

    def prepare(self):
        self.restore(self.before)
        if self.killed_at:
            assert self.run_with(Fault(RENAMES, signal=signal.SIGKILL), self.killed_at).code == "killed"

    def restore(self, wanted):
        present = read_tree(self.root)
        stale = set(difference(present, wanted))
        for name in filter(stale.__contains__, reversed(present)):
            (os.rmdir if present[name] is None else os.unlink)(self.root / name)
        for name in filter(stale.__contains__, wanted):
            (self.root / name).mkdir() if wanted[name] is None else (self.root / name).write_bytes(wanted[name])
        if self.victim:  # or the clock's next tick would be needed to tell a change
            os.utime(self.victim, (1e9, 1e9))

    def run_rival(self):
        self.rival_outcome = run(self.rival)

    def truncate_input(self):
        os.truncate(self.victim, len(self.substitute) // 2)

    def overwrite_input(self):
        with self.victim.open("r+b") as file:
            file.write(self.substitute)

    def replace_input(self):
        self.victim.with_suffix(".next").write_bytes(self.substitute)
        self.victim.with_suffix(".next").replace(self.victim)

    def take_kept_output(self, outcome):
        """A merge that finds its place taken leaves its whole output where it says. This removes it, as users do."""
        said = re.search(r"is kept in (.+): make room, and move the files from there into (.+)", outcome.message)
        if not said:
            return
        kept, home = map(Path, said.groups())
        files = {(home / name).relative_to(self.root).as_posix(): data for name, data in read_tree(kept).items()}
        assert files.keys() >= set(difference(self.after, self.before)), "the kept output lacks a file"
        right = [self.after, self.other] if self.victim else [self.after]
        assert any(files.items() <= each.items() for each in right), "the kept output is wrong"
        shutil.rmtree(kept.parent)

    def check(self, name, outcome):
        self.take_kept_output(outcome)
        tree = read_tree(self.root)
        if self.fault.meanwhile == "run_rival":
            self.check_rivals(outcome, tree)
        elif self.fault.meanwhile:
            self.check_changed_input(outcome, tree)
        elif self.first.code != "ok" or self.plan.is_full:
            assert outcome.code in _FILE_SYSTEM_CODES | {self.first.code} - {"ok"}
            assert not difference(visible(tree), self.before), "a job that must be refused changed something"
        else:
            self.check_outcome(name, outcome)
            self.check_files(name, outcome, tree)
            if tree not in (self.before, self.after):
                self.check_next_run(tree)

    def check_outcome(self, name, outcome):
        if name in ("short transfer", "EINTR", "no locks"):
            assert outcome.code == "ok"
        elif self.fault.signal:
            is_handled = name.startswith("SIGINT") or (name == "SIGTERM" and self.job[0] != "apply_lora")
            assert outcome.code == ("cancelled" if is_handled else "killed")
        else:
            assert outcome.code in _FILE_SYSTEM_CODES | {"ok"}

    def check_files(self, name, outcome, tree):
        shown = visible(tree)
        # Only these keep a run from undoing its own swap.
        is_cut_off = outcome.code == "killed" or name in ("read-only", "SIGINT again and again") or self.killed_at
        if outcome.code == "ok":
            assert not difference(shown, self.after), difference(shown, self.after)
        elif is_cut_off and not self.is_one_rename:
            assert shown.items() <= self.before.items() or shown.items() <= self.after.items(), "outputs are mixed"
        else:
            # A signal may come just after the commit, but an error must mean that nothing has changed.
            assert shown == self.before or (self.fault.signal and shown == self.after), difference(shown, self.before)
        if shown != self.after:
            assert set(self.before.values()) <= {None, *tree.values()}, "bytes are lost"
        if outcome.code != "ok" and not is_cut_off:
            left = {name: data for name, data in tree.items() if name not in shown and (data or self.fault.signal)}
            assert not left, f"left behind: {list(left)}"

    def check_next_run(self, tree):
        """One that fails for want of space must have put the earlier output back, and one that works ends clean.

        A dry run before them changes nothing, and foresees the outcome.
        """
        foreseen = as_dry_run(self.job) and run(as_dry_run(self.job))
        assert not difference(read_tree(self.root), tree), "a dry run changed something"
        if visible(tree) not in (self.before, self.after):
            self.plan.is_full = True
            count = self.plan.count
            outcome = self.run_with(Fault(ALL), 0)
            self.plan.is_full, self.plan.count = False, count
            assert "free" in outcome.message, outcome
            assert not difference(read_tree(self.root), self.before), "the earlier state was not recovered"
        outcome = run(self.job)
        assert foreseen in (None, outcome), foreseen
        assert outcome.code == "ok" or (outcome.code == "output_exists" and visible(tree) == self.after), outcome
        assert not difference(read_tree(self.root), self.after), difference(read_tree(self.root), self.after)

    def check_rivals(self, outcome, tree):
        pairs = ((outcome, self.after), (self.rival_outcome, self.other))
        assert {each.code for each, _ in pairs} <= {"ok", "output_exists"}, self.rival_outcome
        assert tree in [result for each, result in pairs if each.code == "ok"], difference(tree, self.after)
        if not (self.job[-1]["overwrite"] if isinstance(self.job[-1], dict) else "--force" in self.job):
            assert outcome.code != self.rival_outcome.code, "one replaced the other's output unasked"

    def check_changed_input(self, outcome, tree):
        """The output is that of the input as it was or as it became, or there is an error."""
        victim = self.victim.relative_to(self.root).as_posix()
        assert outcome.code in _FILE_SYSTEM_CODES | {"ok"}
        right = [self.after, self.other] if outcome.code == "ok" else [self.before]
        if outcome.code == "ok" and set(difference(self.other, self.before)) == {victim}:
            right = [self.after]  # as it became, the input is refused
        assert any(difference(tree, each) in ([], [victim]) for each in right), difference(tree, right[0])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request = json.load(sys.stdin)
    if once := request.pop("once", None):
        print(json.dumps(Injector(**request).run_with(Fault(*once[0]), once[1])))
        sys.exit()
    names = request.pop("names")
    must_work = not request.pop("is_refused", False)
    sweeper = Sweep(**request)
    assert (sweeper.first.code == "ok") == must_work, sweeper.first
    print(json.dumps({name: sweeper.all_positions(name) for name in names}))
