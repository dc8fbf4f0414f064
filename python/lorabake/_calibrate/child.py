"""Calls a function in a child process. llama.cpp ends its process on a bad model, and that must not be the caller's."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any, TypeAlias, TypeVar

from lorabake._base.errors import LorabakeError, unworded
from lorabake._base.text import shortened

Advance: TypeAlias = Callable[[int], object]  # takes the number of tokens that were run since its last call

_Result = TypeVar("_Result")

# The child takes the parent's import path before it imports anything from the current folder.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_LOG_BYTES = 2**16
_EXTRA = ("llama_cpp", "threadpoolctl")


def require_llama_cpp() -> None:
    if not all(map(find_spec, _EXTRA)):
        problem = "Running the model needs llama-cpp-python and its companions"
        raise LorabakeError("unsupported", f"{problem}. Install them with: pip install 'lorabake[calibrate]'")


def call(job: Callable[[Advance], _Result], label: str, advance: Advance = lambda _: None) -> _Result:
    """The result of `job`, which must be picklable. Any failure is an error that names the model `label`."""
    # NumPy's threads would spin against llama.cpp's.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}
    command, pipe = [sys.executable, "-c", _START, *sys.path], subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        assert child.stdin
        assert child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump(job, child.stdin)
            while message := _receive(child.stdout):
                kind, value = message
                if kind == "result":
                    result: _Result = value
                    return result
                if kind == "error":
                    raise LorabakeError(*value)
                advance(value)
            raise _failure(label, child.wait(), log)
        finally:
            child.kill()
            child.wait()
            child.stdout.close()


def _receive(pipe: IO[bytes]) -> Any:
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


def _failure(label: str, status: int, log: IO[bytes]) -> LorabakeError:
    if status == -9:
        return LorabakeError("out_of_memory", f"llama.cpp was killed while it ran {label}, likely for want of memory.")
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
    lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    causes = [line for line in lines if "error" in line.lower() or "GGML_ASSERT" in line] or lines[-1:]
    cause = shortened(causes[0], 400) if causes else f"it ended with status {status}"
    remedy = "Check that llama.cpp runs this model, and upgrade llama-cpp-python if the model is newer than it"
    return LorabakeError("unsupported", f"llama.cpp cannot run {label}: {cause.rstrip('.')}. {remedy}.")


def serve() -> None:
    """The child's side. If the parent dies, the next message finds its pipe broken, and ends the child."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(kind: str, value: object) -> None:
        pickle.dump((kind, value), pipe)
        pipe.flush()

    try:
        send("result", pickle.load(sys.stdin.buffer)(lambda tokens: send("advance", tokens)))
    except LorabakeError as error:
        send("error", (error.code, unworded(error)))
    except MemoryError:
        send("error", ("out_of_memory", "There is not enough memory to run the model."))
    except OSError as error:
        send("error", ("io_error", f"Cannot keep the results of running the model: {error.strerror or error}."))
