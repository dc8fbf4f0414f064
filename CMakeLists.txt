cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")

# Making a source distribution compiles nothing. It only fetches ggml, for the archive to carry.
if(SKBUILD_STATE STREQUAL "sdist")
  project(lorabake LANGUAGES NONE)
  include(third_party/ggml/bundle.cmake)
  return()
endif()

project(lorabake VERSION ${version} LANGUAGES C CXX)

if(MSVC)
  message(FATAL_ERROR "lorabake needs the vector extensions and the options of GCC or Clang. On Windows, put "
                      "MinGW-w64's gcc and g++ on the PATH, and use the Ninja generator.")
endif()

# SKBUILD is "2", which if() takes for true and option() for false.
if(SKBUILD)
  option(LORABAKE_PYTHON "Build the Python module" ON)
else()
  option(LORABAKE_PYTHON "Build the Python module" OFF)
  option(LORABAKE_LIBRARY "Build the C library" ON)
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

# Everything below, ggml included, ends up inside a shared library that exports only its entry points.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_OBJC_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# So that the linker can leave out what is never called.
if(NOT APPLE AND NOT WIN32)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffunction-sections;-fdata-sections>")
endif()

# CUDA's libraries, or an installed ggml, may lie off the loader's path.
if(NOT DEFINED CMAKE_INSTALL_RPATH_USE_LINK_PATH)
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()

# On 64-bit Windows, GCC aligns the stack to 16 bytes and yet spills AVX registers with moves that need 32. And a
# folder's unit can have more sections than the ordinary object format holds.
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
endif()

if(LORABAKE_PYTHON AND CMAKE_CROSSCOMPILING AND NOT SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Development.Module) # its interpreter cannot run here
elseif(LORABAKE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

include(cmake/notices.cmake)
add_subdirectory(third_party/ggml)
add_subdirectory(csrc)

if(PROJECT_IS_TOP_LEVEL AND TARGET ggml-rpc)
  add_subdirectory(tests/backends EXCLUDE_FROM_ALL)
endif()
