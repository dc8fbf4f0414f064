"""Where the oracles find llama.cpp: its programs on the PATH, and its converters in `LLAMA_CPP_SOURCE`."""

import os
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from support.loopback import ask, free_port, running


def program(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on the PATH: .ci/run shows how to install it")


def source_folder():
    folder = os.environ.get("LLAMA_CPP_SOURCE")
    return Path(folder) if folder else pytest.fail("set LLAMA_CPP_SOURCE to llama.cpp's source folder, as .ci/run does")


@contextmanager
def llama_server(model):
    """Yields a function of a route and its fields."""
    port = free_port()
    asking = partial(ask, f"127.0.0.1:{port}")
    flags = f"--host 127.0.0.1 --port {port} --offline --jinja -c 256 -np 1 -t 1".split()
    with running([program("llama-server"), "-m", str(model), *flags], partial(asking, "health")):
        yield asking
