#!/usr/bin/env bash
# Cross-compiles lorabake on Linux x86-64, and tests it with the other platform's Python where that can be emulated.
#
#   tests/manual/cross.sh TARGET FOLDER [STEP...] [-- PYTEST_ARGUMENT...]
#
#   TARGET                      needs, from Debian                      default steps
#   windows                     g++-mingw-w64-x86-64-posix, wine        wheel sample tests
#   aarch64                     g++-aarch64-linux-gnu, qemu-user        wheel sample tests
#   macos-arm64, macos-x86_64   nothing                                 link
#
# The step `compile` is what .ci/run takes: our own sources in the checkout, unoptimised. `link` adds ggml to that.
# The others take the latest commit. All need micromamba and `pip install cmake ninja pybind11 scikit-build-core ziglang==0.15.2`, and `sample`
# needs lorabake itself. CMAKE_ARGS goes to CMake. A second run in FOLDER builds only what has changed.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
target=$1
mkdir -p "$2" && cd "$2" && shift 2
steps=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do steps+=("$1") && shift; done
pytest_arguments=("${@:2}")

here=$PWD
version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())') # a wheel's tag is the builder's
read -r -a options <<< "${CMAKE_ARGS:-}"
options+=(-DLORABAKE_PYTHON=ON -DLORABAKE_LIBRARY=ON -DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DPYTHON_IS_DEBUG=OFF
          -DPYTHON_MODULE_DEBUG_POSTFIX= -DPYBIND11_USE_CROSSCOMPILING=ON -Dpybind11_DIR="$(python -m pybind11 --cmakedir)")
headers=python/include/python$version

case $target in
  windows)
    conda_platform=win-64 wheel_platform=win_amd64 suffix=.cp${version/./}-win_amd64.pyd library=liblorabake.dll
    headers=python/include
    options+=(-DPython_LIBRARY="$here/python/libs/python${version/./}.lib")
    default_steps=(wheel sample tests) default_tests=(tests)
    ;;
  aarch64)
    conda_platform=linux-aarch64 wheel_platform=linux_aarch64 suffix=.so library=liblorabake.so
    # Emulation is slow, and the other tests are of Python code.
    default_steps=(wheel sample tests) default_tests=(tests/core tests/base/test_json_reader.py tests/cli/test_command_merge.py)
    ;;
  macos-arm64) conda_platform=osx-arm64 suffix=.so default_steps=(link) ;;
  macos-x86_64) conda_platform=osx-64 suffix=.so default_steps=(link) ;;
  *) echo "The target is windows, aarch64, macos-arm64 or macos-x86_64." >&2 && exit 2 ;;
esac
options+=(-DPython_INCLUDE_DIR="$here/$headers" -DPYTHON_MODULE_EXTENSION="$suffix")
toolchain=cmake/toolchains/${target%%-*}.cmake

# Arguments: a folder, a platform, and packages of conda-forge.
conda_packages() {
  [ -d "$1" ] || micromamba create --yes --quiet --prefix "$here/$1" --platform "$2" --channel conda-forge "${@:3}"
}

# Arguments: a file, and the command that it is to run.
write_script() {
  printf '#!/bin/sh\nexec %s "$@"\n' "${*:2}" > "$1"
  chmod +x "$1"
}

update_clone() {
  git init --quiet clone
  git -C clone fetch --quiet "$checkout" HEAD
  git -C clone reset --quiet --hard FETCH_HEAD
}

# ---- macOS ----

# `zig c++` would turn off libc++'s checks of what the oldest macOS has. So its Clang is called directly.
make_macos_tools() {
  export MACOS_TOOLS=$here/tools MACOS_ARCHITECTURE=${target#macos-}
  local zig settings clang c_headers
  zig=$(python -c 'import ziglang; print(ziglang.__path__[0])')
  mkdir -p tools
  settings=$("$zig/zig" c++ -target aarch64-macos.11.0 -E -dM -x c++ - < /dev/null | grep -E '_LIBCPP|_LIBCXX' |
    sed -E 's/#define (\S+) ?(.*)/-D\1=\2/; s/(AVAILABILITY_ANNOTATIONS)=.*/\1=1/' | tr '\n' ' ')
  clang="'$zig/zig' clang -target $MACOS_ARCHITECTURE-apple-macos11.0 -nostdinc -Qunused-arguments -mlinker-version=956"
  clang+=" --ld-path='$here/linker/bin/arm64-apple-darwin20.0.0-ld' -L'$here/tools' -L'$here/libraries/lib'"
  c_headers="-isystem '$zig/lib/include' -isystem '$zig/lib/libc/include/any-macos-any'"
  write_script tools/cc "$clang $c_headers"
  write_script tools/c++ "$clang --driver-mode=g++ $settings -isystem '$zig/lib/libcxx/include'" \
    "-isystem '$zig/lib/libcxxabi/include' $c_headers"
  write_script tools/ar "'$zig/zig' ar"
  write_script tools/ranlib "'$zig/zig' ranlib"
  for name in System m pthread dl; do ln -sf "$zig/lib/libc/darwin/libSystem.tbd" "tools/lib$name.tbd"; done
}

# With Apple's linker. A module's link leaves unknown symbols to the loader, so these are listed: all must be Python's.
step_link() {
  conda_packages linker linux-64 ld64_osx-arm64 llvm-tools
  conda_packages libraries "$conda_platform" --no-deps libcxx
  if [ "$target" = macos-x86_64 ]; then
    # __builtin_cpu_supports needs the compiler's own library, which Xcode's Clang links by itself.
    conda_packages runtime osx-64 --no-deps compiler-rt22_osx-64
    options+=(-DCMAKE_CXX_STANDARD_LIBRARIES="$here/runtime/lib/clang/22/lib/darwin/libclang_rt.osx.a")
  fi
  step_compile
  cmake --build unoptimised --target _core lorabake-shared lorabake-merge -- --quiet
  local nm=(linker/bin/llvm-nm --extern-only) core=unoptimised/csrc/_core.so
  [ "$("${nm[@]}" --defined-only --just-symbol-name $core)" = _PyInit__core ]
  if "${nm[@]}" --defined-only --just-symbol-name unoptimised/csrc/c_api/liblorabake.dylib | grep -v ^_lorabake_; then exit 1; fi
  if "${nm[@]}" -m $core | grep 'dynamically looked up' | grep -v ' __\?Py'; then exit 1; fi
}

# ---- Emulators ----

# Each makes `run-python`, and installs the wheel and the tests' packages for it.
install_windows() {
  export WINEPREFIX=$here/wine WINEDEBUG=-all WINEPATH=$here/python/Library/bin LC_ALL=C.UTF-8
  # NumPy calls functions that Wine 8's C runtime lacks, so Python's own copy of Microsoft's is taken.
  export WINEDLLOVERRIDES="ucrtbase=n;winedbg.exe=d"
  packages=python/Lib/site-packages
  # Wine 8 lacks this library, from which safetensors takes its random numbers.
  [ -f python/bcryptprimitives.dll ] || x86_64-w64-mingw32-gcc-posix -shared -o python/bcryptprimitives.dll -x c - << 'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(BYTE* data, SIZE_T size) { return RtlGenRandom(data, size); }
C
  # Under Wine, Python cannot start with a file for its output.
  printf '#!/bin/bash\nset -o pipefail\nwine "%s" "$@" < /dev/null 2>&1 | cat\n' "$here/python/python.exe" > run-python
  chmod +x run-python
  install_test_packages --platform win_amd64 colorama pip
  ./run-python -m pip --isolated install --quiet --no-index --no-deps --no-compile --force-reinstall \
    --no-warn-script-location dist/*.whl
}

install_aarch64() {
  packages=python/lib/python$version/site-packages
  # The oldest kind of core. Python takes this script for sys.executable, so the processes it starts are emulated too.
  write_script run-python "qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu -E PYTHONHOME='$here/python'" \
    "-0 \"\$0\" '$here/python/bin/python'"
  install_test_packages --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64
  pip install --quiet --upgrade --no-compile --no-deps --target "$packages" --platform $wheel_platform dist/*.whl
}

install_test_packages() {
  [ -d "$packages/pytest" ] || pip install --quiet --no-compile --target "$packages" --only-binary :all: "$@" \
    numpy regex jinja2 pytest gguf safetensors ml_dtypes threadpoolctl
}

prepare_emulator() {
  [ -z "${packages:-}" ] || return 0
  native_path=${PYTHONPATH:-}
  unset PYTHONPATH
  "install_$target"
  cp "build/csrc/c_api/$library" "$packages/lorabake" # for c_library_files.py
}

# ---- The other steps ----

step_compile() {
  cmake -S "$checkout" -B unoptimised -G Ninja --log-level=WARNING --toolchain "$checkout/$toolchain" "${options[@]}" \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O0
  ninja -C unoptimised -t targets all | sed -n -E 's/^(csrc\/.*\.c(pp|xx)\.o(bj)?): .*/\1/p' |
    xargs cmake --build unoptimised --target
}

step_wheel() {
  update_clone
  rm -rf dist
  _PYTHON_HOST_PLATFORM=$wheel_platform SKBUILD_BUILD_DIR=$here/build SKBUILD_BUILD_TARGETS="_core;lorabake-shared" \
    CMAKE_ARGS="--toolchain=$here/clone/$toolchain ${options[*]}" \
    pip wheel --verbose --no-build-isolation --no-deps --wheel-dir dist ./clone > wheel.log 2>&1 ||
    { tail -n 50 wheel.log && exit 1; }
  python clone/tests/distribution/check_wheel.py dist/*.whl
}

# The same bytes as this machine's lorabake gives. ARM64 multiplies in f32, which x86-64 does only for `nearest`.
step_sample() {
  prepare_emulator
  local inputs=(-m clone/examples/sample/model.gguf --lora clone/examples/sample/adapter)
  local sample=("${inputs[@]}" --force --quiet)
  ./run-python -m lorabake "${sample[@]}" -o emulated.gguf
  PYTHONPATH=$native_path python -m lorabake verify "${inputs[@]}" --merged emulated.gguf
  if [ "$target" = aarch64 ]; then sample+=(--rounding nearest); fi
  PYTHONPATH=$native_path python -m lorabake "${sample[@]}" -o native.gguf
  ./run-python -m lorabake --list-backends
  ./run-python -m lorabake "${sample[@]}" -o emulated.gguf
  cmp native.gguf emulated.gguf
}

step_tests() {
  prepare_emulator
  [ ${#pytest_arguments[@]} -gt 0 ] || pytest_arguments=(tests/manual/c_library_files.py "${default_tests[@]}")
  (cd clone && ../run-python -m pytest --quiet "${pytest_arguments[@]}")
}

if [[ $target = macos-* ]]; then
  make_macos_tools
  conda_packages python "$conda_platform" --no-deps "python=$version"
else
  conda_packages python "$conda_platform" "python=$version"
fi
[ ${#steps[@]} -gt 0 ] || steps=("${default_steps[@]}")
for step in "${steps[@]}"; do
  printf '\n== %s: %s (at %d s)\n' "$target" "$step" "$SECONDS"
  "step_$step"
done
echo "Passed: $target ${steps[*]}"
