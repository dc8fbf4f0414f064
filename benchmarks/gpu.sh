#!/usr/bin/env bash
# For a machine with an NVIDIA GPU: builds with no network, tests the backends, and prints the benchmark tables.
#
#   benchmarks/gpu.sh GGML_SOURCE_FOLDER [more CMake options]
#
# It needs CMake, nvcc, compute-sanitizer, and a python3 (or $PYTHON) that has lorabake's dependencies, its `test`
# extra, pybind11 and PyTorch for CUDA. Everything that it makes is in .cache/gpu.
set -euo pipefail
ggml=$(cd "${1:?give the folder of the ggml source}" && pwd)
shift
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
export LORABAKE_BUILD="$PWD/.cache/gpu/build" PYTHONPATH="$PWD/.cache/gpu/python"
step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

step "Requirements"
"$python" -c 'import gguf, ml_dtypes, pybind11, pytest, regex, safetensors, torch; print(torch.cuda.get_device_name())'
compute-sanitizer --version

step "Build"
cmake -S . -B "$LORABAKE_BUILD" --log-level=WARNING -DLORABAKE_GGML_DIR="$ggml" -DLORABAKE_PYTHON=ON \
  -DPython_EXECUTABLE="$python" -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" \
  -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native -DGGML_RPC=ON -DLORABAKE_TEST_HOOKS=ON "$@"
cmake --build "$LORABAKE_BUILD" --parallel "$(getconf _NPROCESSORS_ONLN)" \
  --target _core lorabake-shared lorabake-test-server > /dev/null
rm -rf "$PYTHONPATH"
cp -R python "$PYTHONPATH"
rm -f "$PYTHONPATH"/lorabake/_core.*.so
cp "$LORABAKE_BUILD"/csrc/_core.*.so "$PYTHONPATH/lorabake"
"$python" -m lorabake --list-backends | tee /dev/stderr | grep '^cuda0' > /dev/null

# A failure below must not cost the results that come after it.
status=0

step "Tests"
"$python" -m pytest -q --backends tests/backends || status=1

step "The tests on the GPU, under compute-sanitizer"
# Without PyTorch's cache each tensor is an allocation of its own, so that an overrun shows.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
  "$python" -m pytest -q --backends tests/backends -k 'gpu and not on_every_type' || status=1

step "Benchmarks"
"$python" -m benchmarks.gpu || status=1

step "Done"
exit "$status"
