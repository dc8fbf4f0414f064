# As in a wheel for x86-64. When it is cross-compiled, ggml would otherwise use nothing past SSE2.
foreach(extension IN ITEMS SSE42 AVX AVX2 FMA F16C)
  option(GGML_${extension} "" ON)
endforeach()
