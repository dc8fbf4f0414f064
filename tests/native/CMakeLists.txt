# The one build that `pytest --native` needs: the example host, with lorabake under AddressSanitizer and UBSan, and the
# test programs, one of them under ThreadSanitizer.
#
#   cmake -S tests/native -B build/native -G Ninja -DHOST_GGML_DIR=path/to/ggml && cmake --build build/native
#   LORABAKE_NATIVE_BUILD=build/native pytest --native tests/native

cmake_minimum_required(VERSION 3.24)
project(lorabake-native-tests LANGUAGES C CXX)

# ggml is compiled as it is for the Python module, or its sums would round differently.
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib")
option(GGML_OPENMP "" OFF)
option(LORABAKE_SHARED "" ON)
option(LORABAKE_INSTALL "" ON)
option(LORABAKE_TEST_HOOKS "" ON) # to pick kernels whose arithmetic is the same in every build

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(${sanitizers})

# The host holds one copy of ggml, and the shared library a second.
add_subdirectory(../../examples/host host)
target_compile_options(lorabake-settings INTERFACE -O1 -g1 ${sanitizers})

function(add_test_program name source)
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(${name} PRIVATE -O1 -g1 -Wall -Wextra -Werror ${sanitizers})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

find_package(Threads REQUIRED)
add_test_program(misuse misuse.c lorabake-shared)
add_test_program(switching switching.c lorabake-shared Threads::Threads)
# Its includes find the release's headers, which lie beside it.
add_test_program(released ../compatibility/v0.1.0/program.c lorabake-shared ggml)
# As a host with static libraries gets it: one ggml for both.
add_test_program(ggml_buffers ggml_buffers.c lorabake-static ggml)
target_compile_definitions(ggml_buffers PRIVATE GGML_MAX_NAME=128)

# The fuzz targets, as seeded property tests. Their own code is not what is being tested, so it is compiled quickly.
set(fuzz_sources configs.cpp merging.cpp mutations.cpp samples.cpp seeded.cpp targets.cpp)
list(TRANSFORM fuzz_sources PREPEND ../fuzz/native/)
set_source_files_properties(${fuzz_sources} PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=undefined")
add_executable(seeded ${fuzz_sources})
target_link_libraries(seeded PRIVATE lorabake-static lorabake-core)

# ThreadSanitizer cannot be combined with the others, so the library is compiled once more: unoptimised, and with the
# baseline kernels alone. ggml is reused as it is, since each of its graphs runs on one thread.
get_filename_component(csrc ../../csrc ABSOLUTE)
set(compiled_apart quant/kernels/kernel_set quant/kernels/feedback_set quant/kernels/layer_set base/no_hooks)
list(TRANSFORM compiled_apart REPLACE ".+" "${csrc}/\\0.cpp")
add_executable(threads threads.c ${compiled_apart})
lorabake_add_folders(threads base formats layout quant device adapter checks merge output tables models families trainers
                     plan c_api)
target_compile_features(threads PRIVATE cxx_std_20)
target_include_directories(threads PRIVATE "${csrc}" "${csrc}/include")
target_compile_definitions(threads PRIVATE LORABAKE_ISA=baseline
                                           $<TARGET_PROPERTY:lorabake-settings,INTERFACE_COMPILE_DEFINITIONS>)
target_compile_options(threads PRIVATE -O0 -g1 -fsanitize=thread)
target_link_libraries(threads PRIVATE lorabake-ggml Threads::Threads)
set_target_properties(threads PROPERTIES LINK_OPTIONS -fsanitize=thread)
