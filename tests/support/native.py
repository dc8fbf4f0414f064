"""The build of tests/native/CMakeLists.txt, and a process in which Python can load its library."""

import multiprocessing
import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import lorabake
from support.c_library import Library
from support.devices import require_test_hooks

ROOT = Path(__file__).parents[2]
# A sanitizer build fuses other multiplications and additions than a release does. These kernels fuse none.
SAME_ARITHMETIC = {"LORABAKE_KERNELS": "portable"} if os.uname().machine == "x86_64" else {}


def run(*command, **environment):
    arguments = [str(part) for part in command]
    done = subprocess.run(arguments, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Build:
    def __init__(self, folder):
        require_test_hooks()  # for SAME_ARITHMETIC
        self.folder = Path(folder).resolve()
        self.library = self.folder / "lib" / "liblorabake.so"
        # AddressSanitizer must be the first library of a process, and must find C++'s when it starts.
        runtimes = re.findall(r"=> (\S*/lib(?:asan|stdc\+\+)\.so\S*)", run("ldd", self.library))
        self.preloading = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", **SAME_ARITHMETIC}

    def program(self, name):
        return self.folder / "bin" / name

    def setting(self, name):
        return re.search(rf"^{name}:\w+=(.*)$", (self.folder / "CMakeCache.txt").read_text(), re.MULTILINE)[1]


class Worker:
    """Holds the library and the Python module side by side, each with its own ggml."""

    def __init__(self, build):
        self._library = build.library
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, build.preloading):
            self.call("version")

    def close(self):
        self._pool.shutdown()

    def call(self, method, *arguments, **options):
        return self._pool.submit(_call, self._library, method, *arguments, **options).result()

    def merge(self, model, *adapters, **options):
        """`Library.merge`. An adapter is at strength 1, unless it comes in a list with another."""
        uses = [adapter if isinstance(adapter, list) else [adapter, 1.0] for adapter in adapters]
        return self.call("merge", model, uses, **options)

    def refusal(self, code, model, *adapters, **options):
        with pytest.raises(lorabake.LorabakeError) as caught:
            self.merge(model, *adapters, **options)
        assert caught.value.code == code, caught.value.message
        return caught.value.message

    def apply_lora(self, model, uses, output, **options):
        """The Python package's merge of `(path, strength)` pairs."""
        self._pool.submit(_apply_lora, model, uses, output, **options).result()
        return output


def _call(path, method, *arguments, **options):
    return getattr(Library(path), method)(*arguments, **options)


def _apply_lora(model, uses, output, **options):
    lorabake.apply_lora(model, [lorabake.Adapter(*use) for use in uses], output, overwrite=True, **options)
