#!/usr/bin/env bash
# Builds the Python module and the C library with ggml's Vulkan backend, and runs the device tests on lavapipe, Mesa's
# Vulkan driver for the CPU.
#
#   tests/manual/vulkan.sh [PYTEST_ARGUMENT...]
#
# It is for x86-64 Linux, and needs micromamba and a `python` with lorabake's `test` and `lint` extras. CMAKE_ARGS goes
# to CMake. All that it makes is in .cache/vulkan*, and a second run builds only what changed.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/.cache/vulkan-tools
export LORABAKE_BUILD=$PWD/.cache/vulkan PYTHONPATH=$PWD/.cache/vulkan-python

if [ ! -x "$tools/plain-glslc" ]; then
  micromamba create --yes --quiet --prefix "$tools" --channel conda-forge \
    mesa-lavapipe libvulkan-loader libvulkan-headers spirv-headers shaderc
  # This glslc accepts an extension that its optimiser then rejects. The wrapper fails ggml's test for each optional
  # one, which leaves out the shaders for cooperative matrices.
  cat > "$tools/plain-glslc" << 'SHELL'
#!/bin/sh
for word; do
  case $word in */feature-tests/*)
    grep -o 'GL_[A-Za-z0-9_]*' "$word" | sed 's/^/extension not supported: /' >&2 && exit 1
  esac
done
exec "${0%/*}/bin/glslc" "$@"
SHELL
  chmod +x "$tools/plain-glslc"
fi

# shellcheck disable=SC2086
CMAKE_PREFIX_PATH=$tools cmake -S . -B "$LORABAKE_BUILD" -G Ninja --log-level=WARNING -DLORABAKE_PYTHON=ON \
  -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
  -DGGML_VULKAN=ON -DVulkan_GLSLC_EXECUTABLE="$tools/plain-glslc" -DGGML_RPC=ON -DLORABAKE_TEST_HOOKS=ON ${CMAKE_ARGS:-}
cmake --build "$LORABAKE_BUILD" --target _core lorabake-shared lorabake-test-server -- --quiet
rm -rf "$PYTHONPATH"
cp -R python "$PYTHONPATH"
rm -f "$PYTHONPATH"/lorabake/_core.*.so
cp "$LORABAKE_BUILD"/csrc/_core.*.so "$PYTHONPATH/lorabake"

export VK_DRIVER_FILES=$tools/share/vulkan/icd.d/lvp_icd.x86_64.json
export GGML_VK_VISIBLE_DEVICES=0 # ggml passes over a device that is a CPU, unless it is named
# Without the device, its tests would not be collected.
python -m lorabake --list-backends | grep '^vulkan0' || { echo "ggml finds no Vulkan device" >&2 && exit 1; }
python -m pytest --quiet --backends tests/backends -k vulkan "$@"
