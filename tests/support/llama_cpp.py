"""Where the oracles find llama.cpp: its programs on the PATH, and its converters in `LLAMA_CPP_SOURCE`."""

import os
import shutil
from pathlib import Path

import pytest


def program(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on the PATH: .ci/run shows how to install it")


def source_folder():
    folder = os.environ.get("LLAMA_CPP_SOURCE")
    return Path(folder) if folder else pytest.fail("set LLAMA_CPP_SOURCE to llama.cpp's source folder, as .ci/run does")
