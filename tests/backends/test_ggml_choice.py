"""Which ggml CMake takes, and with which options. The ggml here is only a description: nothing is compiled."""

import subprocess
from pathlib import Path

import pytest

OURS = Path(__file__).parents[2] / "third_party" / "ggml"
ORIGINS = ["system", "parent", "parent's system", "folder"]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def configure(folder, origin, version="1.0.0", backend="ggml-cpu", *, is_plug_in=False, settings=""):
    """What CMake prints, in one line. The last words of a success are lorabake's definitions and ggml's options."""
    write(
        folder / "package" / "ggml-config.cmake",
        f"""set(GGML_BACKEND_DL {is_plug_in})
        set(GGML_AVAILABLE_BACKENDS {backend})
        if(NOT TARGET ggml::ggml)
          add_library(ggml::ggml UNKNOWN IMPORTED GLOBAL)
        endif()""",
    )
    write(
        folder / "package" / "ggml-config-version.cmake",
        f"set(PACKAGE_VERSION {version})\nset(PACKAGE_VERSION_COMPATIBLE TRUE)",
    )
    write(
        folder / "source" / "CMakeLists.txt",
        f"""option(GGML_BACKEND_DL "" {is_plug_in})
        option(GGML_METAL "" ON)
        option(GGML_CUDA_NO_VMM "" OFF)
        add_library(ggml INTERFACE)
        add_library({backend} INTERFACE)
        add_library(ggml-base INTERFACE CMakeLists.txt)
        set_target_properties(ggml PROPERTIES VERSION "{version}")""",
    )
    write(folder / "llama" / "CMakeLists.txt", "find_package(ggml REQUIRED)\nadd_library(ggml ALIAS ggml::ggml)")
    choices = {
        "system": "set(LORABAKE_SYSTEM_GGML ON)",
        "parent": "add_subdirectory(source)",
        "parent's system": "add_subdirectory(llama)",
        "folder": f'set(LORABAKE_GGML_DIR "{folder.as_posix()}/source")',
    }
    write(
        folder / "CMakeLists.txt",
        f"""cmake_minimum_required(VERSION 3.24)
        project(host NONE)
        {settings}
        {choices[origin]}
        add_subdirectory("{OURS.as_posix()}" ours)
        get_target_property(definitions lorabake-ggml INTERFACE_COMPILE_DEFINITIONS)
        message("Taken: ${{definitions}} METAL=${{GGML_METAL}} NO_VMM=${{GGML_CUDA_NO_VMM}}")""",
    )
    command = ["cmake", "-S", folder, "-B", folder / "build", f"-Dggml_DIR={folder / 'package'}"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode == 0) == ("Taken:" in ended.stderr), ended.stderr
    return " ".join(ended.stderr.split())


@pytest.mark.parametrize("origin", ORIGINS)
def test_a_fit_ggml_is_taken_and_only_a_private_one_has_its_log_captured(tmp_path, origin):
    printed = configure(tmp_path, origin, "1.12.3")
    assert "Taken:" in printed
    assert ("LORABAKE_SHARED_GGML" in printed) == (origin != "folder")


@pytest.mark.parametrize(
    ("ggml", "problem"),
    [
        ({"version": "0.12.0"}, "is version 0.12.0"),
        ({"version": "2.0.0"}, "is version 2.0.0"),
        ({"version": ""}, "states no version"),
        ({"is_plug_in": True}, "is built with GGML_BACKEND_DL"),
        ({"backend": "ggml-cuda"}, "has no CPU backend"),
    ],
)
@pytest.mark.parametrize("origin", ORIGINS)
def test_any_other_is_refused_with_what_is_needed(tmp_path, origin, ggml, problem):
    printed = configure(tmp_path, origin, **ggml)
    assert "Taken:" not in printed
    assert "lorabake needs ggml 1.x" in printed
    assert problem in printed


@pytest.mark.parametrize(
    ("processor", "architectures", "metal"),
    [
        ("x86_64", "", "OFF"),
        ("arm64", "", "ON"),
        ("arm64", "x86_64", "OFF"),
        ("x86_64", "arm64", "ON"),
        ("arm64", "arm64;x86_64", "OFF"),
    ],
)
def test_metal_is_off_for_intel_macs_and_cuda_does_not_link_the_driver(tmp_path, processor, architectures, metal):
    settings = f'set(APPLE 1)\nset(CMAKE_SYSTEM_PROCESSOR {processor})\nset(CMAKE_OSX_ARCHITECTURES "{architectures}")'
    assert f"METAL={metal} NO_VMM=ON" in configure(tmp_path, "folder", settings=settings)
