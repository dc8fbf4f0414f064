# An app that has a ggml of its own, and builds lorabake against it:
#
#   cmake -S examples/host -B build/host -DHOST_GGML_DIR=path/to/ggml -DCMAKE_BUILD_TYPE=Release
#   cmake --build build/host

cmake_minimum_required(VERSION 3.24)
project(host LANGUAGES C CXX)

set(HOST_GGML_DIR "" CACHE PATH "A ggml source folder")
if(NOT HOST_GGML_DIR)
  message(FATAL_ERROR "Set HOST_GGML_DIR to a ggml source folder.")
endif()

option(BUILD_SHARED_LIBS "Build ggml and lorabake as shared libraries" OFF)
add_compile_definitions(GGML_MAX_NAME=128) # image models have long names

# ggml comes first, so that lorabake finds the target and brings no copy of its own.
add_subdirectory("${HOST_GGML_DIR}" ggml EXCLUDE_FROM_ALL)
add_subdirectory(../.. lorabake)

add_executable(host host.cpp)
target_compile_features(host PRIVATE cxx_std_17)
target_link_libraries(host PRIVATE ggml lorabake::lorabake)
