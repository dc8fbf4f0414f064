# Windows on x86-64, with Debian's g++-mingw-w64-x86-64-posix. The other flavour of GCC 12 has no std::thread.

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_RC_COMPILER x86_64-w64-mingw32-windres)

# As in a wheel. When it is cross-compiled, ggml would otherwise use nothing past SSE2.
foreach(extension IN ITEMS SSE42 AVX AVX2 FMA F16C)
  option(GGML_${extension} "" ON)
endforeach()
