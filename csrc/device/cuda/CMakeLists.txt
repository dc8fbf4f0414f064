# The fused kernel, compiled for a device. The rest of this folder is in every build.

option(LORABAKE_CUDA "Work on CUDA tensors, with the fused kernel" ${GGML_CUDA})

if(LORABAKE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90) # later devices compile the last when they first use it
  endif()
  enable_language(CUDA)
  add_library(lorabake-device OBJECT EXCLUDE_FROM_ALL runtime.cu)
  target_include_directories(lorabake-device PRIVATE ../..)
  target_compile_definitions(lorabake-device PRIVATE LORABAKE_ISA=device LORABAKE_ONE_LANE)
  target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-device>)
  set_property(SOURCE memory.cpp TARGET_DIRECTORY lorabake-core APPEND PROPERTY COMPILE_DEFINITIONS LORABAKE_CUDA)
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
