#!/usr/bin/env bash
# For a machine with nvcc 13 and no NVIDIA driver: builds a wheel with GGML_CUDA, installs it in a new environment, and
# checks that it merges on the CPU, and says why it has no device.
#
#   tests/manual/cuda.sh FOLDER
#
# It needs `pip install scikit-build-core pybind11 cmake ninja`, and takes cuBLAS and NVML's header from PyPI. FOLDER
# must lie outside the checkout, since CMake keeps no library path that is inside. To save time, the device code is
# unoptimised PTX for one architecture. CMAKE_ARGS goes to CMake, and a second run builds only what changed.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/../..")
mkdir -p "$1" && cd "$1"
cublas=$PWD/cublas/nvidia/cu13
unset PYTHONPATH LD_LIBRARY_PATH

[ -d cublas ] || pip install --quiet --no-deps --target cublas nvidia-cublas==13.1.1.3 nvidia-nvml-dev==13.0.87

rm -rf wheel
CMAKE_ARGS="-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=75-virtual -DGGML_CUDA_FA_QUANTS=f16-f16 ${CMAKE_ARGS:-}" \
  pip wheel --verbose --no-deps --no-build-isolation --wheel-dir wheel "$checkout" \
  --config-settings build-dir="$checkout/.cache/cuda" \
  --config-settings cmake.define.CMAKE_CUDA_FLAGS_RELEASE="-O0 -Ofc=max -DNDEBUG -I$cublas/include" \
  --config-settings cmake.define.CUDA_cublas_LIBRARY="$cublas/lib/libcublas.so.13" \
  --config-settings cmake.define.CUDA_cublasLt_LIBRARY="$cublas/lib/libcublasLt.so.13"

python -m venv --clear user
user/bin/pip install --quiet wheel/*.whl
set -x
ldd user/lib/python*/site-packages/lorabake/_core.*.so | tee libraries.txt
grep -q libcublas libraries.txt
if grep -E 'libcuda[.]so|not found' libraries.txt; then exit 1; fi

merge=(user/bin/lorabake --model "$checkout/examples/sample/model.gguf" --lora "$checkout/examples/sample/adapter" --force)
user/bin/python -c 'from lorabake import _core; assert _core.has_fused_kernel'
user/bin/lorabake --list-backends
"${merge[@]}" --output auto.gguf
"${merge[@]}" --output cpu.gguf --backend cpu
cmp auto.gguf cpu.gguf
if "${merge[@]}" --output cuda.gguf --backend cuda 2> refusal.txt; then exit 1; fi
grep 'there is no cuda device.*CUDA driver' refusal.txt
echo Passed
