"""What the library exports and installs, and the ways to build against it."""

import re
import shlex
from typing import get_args

import pytest

import lorabake
from lorabake import _core
from lorabake._base.errors import ErrorCode
from support.diffusion_adapters import kohya_pair
from support.files import normal, read_tensors, write_gguf, write_safetensors
from support.native import ROOT, run

INCLUDE = ROOT / "csrc" / "include"
HEADER = (INCLUDE / "lorabake.h").read_text()
CONSUMER = ROOT / "tests" / "native" / "consumer"


def exports(path):
    return {line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", path).splitlines()}


def test_only_our_symbols_are_exported(build):
    assert exports(build.library) == set(re.findall(r"^LORABAKE_API .*?(lorabake_\w+)\(", HEADER, re.MULTILINE))
    assert exports(_core.__file__) == {"PyInit__core"}
    for path in (build.library, _core.__file__):
        assert "ggml" not in run("nm", "--dynamic", "--undefined-only", path)


def test_statuses_are_the_error_codes(library):
    declared = {int(number): name.lower() for name, number in re.findall(r"LORABAKE_(?!ROUNDING)(\w+) = (\d+)", HEADER)}
    names = library.call("status_names", len(declared))
    assert dict(enumerate(names)) == declared
    assert set(names) == {"ok", *get_args(ErrorCode), "internal_error"}
    assert library.call("version") == lorabake.__version__


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_headers_compile_strictly(build, language, standard):
    strict = ("cc", "-x", language, f"-std={standard}", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only")
    run(*strict, INCLUDE / "lorabake.h")
    run(*strict, "-isystem", f"{build.setting('HOST_GGML_DIR')}/include", INCLUDE / "lorabake_ggml.h")


def test_only_our_files_are_installed(prefix):
    names = {path.name for path in prefix.rglob("*") if path.is_file()}
    assert {
        "lorabake.h",
        "lorabake_ggml.h",
        "lorabake.pc",
        "lorabakeConfig.cmake",
        "liblorabake.so",
        "lorabake-merge",
    } <= names
    assert all(re.match(r"(lib)?lorabake|LICENSE|NOTICES", name) for name in names), names


def with_cmake(prefix, folder):
    run("cmake", "-S", CONSUMER, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)


def with_pkg_config(prefix, folder):
    found = next(prefix.rglob("pkgconfig"))
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "lorabake", PKG_CONFIG_PATH=str(found)))
    run("cc", "-std=c99", CONSUMER / "consumer.c", "-o", folder / "consumer", *flags, f"-Wl,-rpath,{found.parent}")


@pytest.mark.parametrize("make", [with_cmake, with_pkg_config])
def test_consumer_merges_a_file(build, library, prefix, tmp_path, make):
    make(prefix, tmp_path)
    model = write_gguf(tmp_path / "model.gguf", {"layer.weight": (normal(1, 16, 64), "Q8_0")}, None)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", kohya_pair("layer", (16, 64))[0])
    run(tmp_path / "consumer", model, adapter, tmp_path / "c.gguf", **build.preloading)
    expected = read_tensors(library.apply_lora(model, [(adapter, 0.8)], tmp_path / "python.gguf"))
    assert read_tensors(tmp_path / "c.gguf")["layer.weight"].data == expected["layer.weight"].data


def test_plain_build_needs_no_python_and_the_wheel_has_no_library(build, tmp_path):
    def targets(*options):
        run("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *options)
        return run("ninja", "-C", tmp_path, "-t", "targets", "all")

    plain = targets(f"-DLORABAKE_GGML_DIR={build.setting('HOST_GGML_DIR')}", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    assert "liblorabake.so" in plain
    assert "bindings" not in plain
    assert "liblorabake.so" not in targets("-DSKBUILD=2", "-ULORABAKE_LIBRARY")
