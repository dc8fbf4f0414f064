# The fuzz targets for libFuzzer, under AddressSanitizer and UBSan. It takes Clang.
#
#   CC=clang CXX=clang++ cmake -S tests/fuzz/native -B build/fuzz -G Ninja -DLORABAKE_GGML_DIR=path/to/ggml
#   cmake --build build/fuzz
#   build/fuzz/fuzz --target=gguf -max_total_time=600 -max_len=8192 -timeout=10 -malloc_limit_mb=300
#
# The targets are gguf, safetensors, layout, adapter, adapter_config, model_config, metadata, index, imatrix, name_map and
# pattern. With -DLORABAKE_PYTHON=ON there is also a `_core` for atheris.

cmake_minimum_required(VERSION 3.24)
project(lorabake-fuzz LANGUAGES C CXX)

set(CMAKE_BUILD_TYPE Release)
# Two checks are left out so that the older runtime that comes with atheris can load the module.
set(sanitizers -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function -fno-sanitize-recover=all)
option(LORABAKE_SHARED "" OFF)
add_subdirectory(../../.. lorabake)
target_compile_options(lorabake-settings INTERFACE -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers})

set(sources configs.cpp libfuzzer.cpp merging.cpp mutations.cpp samples.cpp targets.cpp)
# Coverage of these, and of the rounding loops, would guide nothing and take most of the time.
set_source_files_properties(${sources} ../../../csrc/quant/kernels/kernel_set.cpp
                            ../../../csrc/quant/kernels/feedback_set.cpp ../../../csrc/quant/kernels/integer_set.cpp
                            ../../../csrc/quant/kernels/layer_set.cpp DIRECTORY . ../../../csrc
                            PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)

add_executable(fuzz ${sources})
target_link_libraries(fuzz PRIVATE lorabake-static lorabake-core)
target_link_options(fuzz PRIVATE ${sanitizers} -fsanitize=fuzzer)
