# macOS without Apple's SDK, so without Metal and Accelerate. tests/manual/cross.sh makes the folder MACOS_TOOLS, from
# the Clang and the open-source headers of the ziglang package.

set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR "$ENV{MACOS_ARCHITECTURE}")
set(CMAKE_C_COMPILER "$ENV{MACOS_TOOLS}/cc")
set(CMAKE_CXX_COMPILER "$ENV{MACOS_TOOLS}/c++")
set(CMAKE_AR "$ENV{MACOS_TOOLS}/ar" CACHE FILEPATH "")
set(CMAKE_RANLIB "$ENV{MACOS_TOOLS}/ranlib" CACHE FILEPATH "")
set(CMAKE_INSTALL_NAME_TOOL true CACHE FILEPATH "")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY) # so that compiling alone needs no linker

option(GGML_METAL "" OFF)
option(GGML_ACCELERATE "" OFF)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  include("${CMAKE_CURRENT_LIST_DIR}/avx2.cmake")
endif()
