"""The command as a process: a reader that has gone, a signal during start-up, little memory."""

import os
import subprocess
import sys

import pytest

from support.command import SAMPLE

_COMMAND = [sys.executable, "-m", "lorabake"]


def status_without_reader(*arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        return subprocess.run([*_COMMAND, *arguments], stdout=pipe, stderr=pipe, check=False).returncode


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--json",), 0), (("--events",), 1)])
def test_status_says_whether_the_output_was_written_though_nobody_reads(tmp_path, flags, status):
    assert status_without_reader(*SAMPLE, "-o", tmp_path / "out.gguf", *flags) == status
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"] * (status == 0)


def test_help_and_a_failed_verification_keep_their_status_though_nobody_reads():
    assert status_without_reader("--help") == 0
    assert status_without_reader("verify", *SAMPLE, "--merged", SAMPLE[1]) == 1


# The signal comes in a finaliser, where Python would print its exception and go on, as it does in importlib's.
_SIGNAL_AT_IMPORT = """
import sys

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            _signal.raise_signal(2) if name == "signal" else Finaliser()

class Finaliser:
    def __del__(self):
        _signal.raise_signal(2)
        (lambda: None)()

import _signal
_signal.signal(2, _signal.default_int_handler)
module = sys.argv.pop(1)
sys.modules.pop(module, None)
sys.meta_path.insert(0, Finder())
from lorabake.cli import main
sys.exit(main())
"""


@pytest.mark.parametrize("module", ["signal", "lorabake._cli.parser", "lorabake._core"])
def test_ctrl_c_during_start_up(tmp_path, module):
    command = [sys.executable, "-c", _SIGNAL_AT_IMPORT, module, *SAMPLE, "-o", tmp_path / "out.gguf"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (130, "error: Interrupted.\n", [])


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's limit on address space")
@pytest.mark.parametrize("kib", range(61440, 61440 + 8400, 350))  # a thread's stack wide: one leaves it nothing more
def test_little_memory_gives_an_output_or_a_message(tmp_path, kib):
    command = ["sh", "-c", f'ulimit -v {kib} && exec "$@"', "sh", *_COMMAND, *SAMPLE, "-o", tmp_path / "out.gguf"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr
    written = [path.name for path in tmp_path.iterdir()]
    assert (done.returncode, done.stderr[:7], written) in ((0, "", ["out.gguf"]), (1, "error: ", []))
