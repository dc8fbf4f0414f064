#include "device/processor.h"

#include <ggml-cpu.h>

#include <string>

#include "base/error.h"

namespace lorabake {
namespace {

std::string missing_extensions() {
  std::string names;
#ifdef __x86_64__
  const auto need = [&](const char* name, bool is_used, bool is_present) {
    if (is_used && !is_present) names += text(names.empty() ? "" : ", ", name);
  };
  // ggml's answers are constants that say how it was compiled, so any processor can ask.
  need("AVX", ggml_cpu_has_avx(), __builtin_cpu_supports("avx"));
  need("AVX2", ggml_cpu_has_avx2(), __builtin_cpu_supports("avx2"));
  need("FMA", ggml_cpu_has_fma(), __builtin_cpu_supports("fma"));
  need("BMI2", ggml_cpu_has_bmi2(), __builtin_cpu_supports("bmi2"));
  need("AVX-512", ggml_cpu_has_avx512(), __builtin_cpu_supports("avx512f"));
  need("AVX-512 VBMI", ggml_cpu_has_avx512_vbmi(), __builtin_cpu_supports("avx512vbmi"));
  need("AVX-512 VNNI", ggml_cpu_has_avx512_vnni(), __builtin_cpu_supports("avx512vnni"));
  need("AVX-512 BF16", ggml_cpu_has_avx512_bf16(), __builtin_cpu_supports("avx512bf16"));
#endif
  return names;
}

}  // namespace

void check_processor() {
  const std::string missing = missing_extensions();
  if (missing.empty()) return;
  throw Error(code::kUnsupported, "this build of lorabake needs instructions that the processor lacks: ", missing,
              ". Build it from source on this machine");
}

}  // namespace lorabake
