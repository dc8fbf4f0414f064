# The one build that `pytest --native` needs: the example host, with lorabake under AddressSanitizer and UBSan, and the
# test programs.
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

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(${sanitizers})

# The host holds one copy of ggml, and the shared library a second.
add_subdirectory(../../examples/host host)
target_compile_options(lorabake-settings INTERFACE -O1 -g1 ${sanitizers})

function(add_test_program name library)
  add_executable(${name} ${name}.c)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(${name} PRIVATE -O1 -g1 -Wall -Wextra -Werror ${sanitizers})
  target_link_libraries(${name} PRIVATE ${library} ${ARGN})
endfunction()

find_package(Threads REQUIRED)
add_test_program(misuse lorabake-shared)
add_test_program(switching lorabake-shared Threads::Threads)
# As a host with static libraries gets it: one ggml for both.
add_test_program(ggml_buffers lorabake-static ggml)
target_compile_definitions(ggml_buffers PRIVATE GGML_MAX_NAME=128)
