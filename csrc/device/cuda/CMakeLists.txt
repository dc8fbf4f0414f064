# The fused kernel, compiled for a device or for the host. The rest of this folder is in every build.

option(LORABAKE_CUDA "Work on CUDA tensors, with the fused kernel" ${GGML_CUDA})
option(LORABAKE_CUDA_EMULATOR "For the tests: the fused kernel on the host" OFF)

function(lorabake_add_runtime name source definition)
  add_library(lorabake-${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_include_directories(lorabake-${name} PRIVATE ../..)
  target_compile_definitions(lorabake-${name} PRIVATE LORABAKE_ISA=${name} LORABAKE_ONE_LANE)
  target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-${name}>)
  set_property(SOURCE memory.cpp TARGET_DIRECTORY lorabake-core APPEND PROPERTY COMPILE_DEFINITIONS ${definition})
endfunction()

if(LORABAKE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90) # later devices compile the last when they first use it
  endif()
  enable_language(CUDA)
  lorabake_add_runtime(device runtime.cu LORABAKE_CUDA)
  target_compile_features(lorabake-device PRIVATE cuda_std_20)
  # The tables of block layouts are constexpr functions.
  target_compile_options(lorabake-device PRIVATE --expt-relaxed-constexpr --threads=0)
  find_package(CUDAToolkit REQUIRED GLOBAL)
  # ggml's runtime if it has one; otherwise our own, which shares memory and streams with any other in the process.
  if(GGML_CUDA AND NOT GGML_STATIC)
    target_link_libraries(lorabake-core PRIVATE $<LINK_ONLY:CUDA::cudart>)
  else()
    target_link_libraries(lorabake-core PRIVATE $<LINK_ONLY:CUDA::cudart_static>)
  endif()
endif()

if(LORABAKE_CUDA_EMULATOR)
  lorabake_add_runtime(emulator emulator.cpp LORABAKE_CUDA_EMULATOR)
  target_link_libraries(lorabake-emulator PRIVATE lorabake-settings)
  target_compile_options(lorabake-emulator PRIVATE -O1 -fno-strict-aliasing)
endif()
