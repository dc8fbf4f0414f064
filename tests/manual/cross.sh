#!/usr/bin/env bash
# Cross-compiles the latest commit's Python module and C library, and tests them with the other platform's Python.
#
#   tests/manual/cross.sh aarch64|windows FOLDER [PYTEST_ARGUMENT...]
#
# It needs micromamba, `pip install cmake ninja pybind11`, and from Debian either g++-aarch64-linux-gnu and qemu-user,
# or g++-mingw-w64-x86-64-posix and wine. CMAKE_ARGS goes to CMake. A second run in FOLDER builds only what changed.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
target=$1
mkdir -p "$2" && cd "$2" && shift 2
here=$PWD version=3.11
tests=(tests/manual/c_library_files.py)

case $target in
  aarch64)
    conda_platform=linux-aarch64
    pip_options=(--platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64)
    packages=python/lib/python$version/site-packages
    python_options=(-DPython_INCLUDE_DIR="$here/python/include/python$version" -DPYTHON_MODULE_EXTENSION=.so)
    built=(build/csrc/_core.so build/csrc/c_api/liblorabake.so)
    # The oldest kind of core. Python takes this script for sys.executable, so the processes it starts are emulated too.
    launch="qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu -E PYTHONHOME='$here/python' -0 \"\$0\""
    launch+=" '$here/python/bin/python'"
    # Emulation is slow, and the other tests are of Python code.
    tests+=(tests/core tests/base/test_json_reader.py tests/cli/test_command_merge.py)
    ;;
  windows)
    conda_platform=win-64
    pip_options=(--platform win_amd64 colorama 'numpy<2') # NumPy 2 calls functions that Wine 8 lacks
    packages=python/Lib/site-packages
    python_options=(-DPython_INCLUDE_DIR="$here/python/include" -DPYTHON_MODULE_EXTENSION=.pyd
                    -DPython_LIBRARY="$here/python/libs/python${version/./}.lib")
    built=(build/csrc/_core.pyd build/csrc/c_api/liblorabake.dll)
    launch="wine '$here/python/python.exe'"
    export WINEPREFIX=$here/wine WINEDEBUG=-all WINEPATH=$here/python/Library/bin LC_ALL=C.UTF-8
    tests+=(tests)
    ;;
  *) echo "The target is aarch64 or windows." >&2 && exit 2 ;;
esac

[ -d clone ] || git clone --quiet "$checkout" clone
git -C clone pull --quiet --ff-only

[ -d python ] || micromamba create --yes --quiet --prefix "$here/python" --platform $conda_platform \
  --channel conda-forge python=$version
[ -d $packages/pytest ] || pip install --quiet --no-compile --target $packages --python-version $version \
  --only-binary :all: "${pip_options[@]}" numpy regex jinja2 pytest gguf safetensors ml_dtypes
printf '#!/bin/sh\nexec %s "$@"\n' "$launch" > run-python
chmod +x run-python

# shellcheck disable=SC2086
cmake -S clone -B build -G Ninja --log-level=WARNING --toolchain "$here/clone/cmake/toolchains/$target.cmake" \
  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DLORABAKE_PYTHON=ON -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
  -DPYTHON_IS_DEBUG=OFF -DPYTHON_MODULE_DEBUG_POSTFIX= "${python_options[@]}" ${CMAKE_ARGS:-}
cmake --build build --target _core lorabake-shared
rm -rf $packages/lorabake
cp -r clone/python/lorabake $packages
cp "${built[@]}" $packages/lorabake

cd clone
../run-python -m lorabake --list-backends
[ $# -gt 0 ] || set -- "${tests[@]}"
../run-python -m pytest --quiet "$@"
