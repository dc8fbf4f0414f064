#include <iterator>
#include <vector>

#include "base/hooks.h"
#include "quant/kernels/feedback.h"
#include "quant/kernels/kernels.h"
#include "quant/kernels/layer.h"

namespace lorabake {

namespace baseline {
extern const Kernels kKernels;
extern const FeedbackKernels kFeedbackKernels;
extern const LayerKernels kLayerKernels;
}  // namespace baseline
namespace avx2 {
extern const Kernels kKernels;
extern const FeedbackKernels kFeedbackKernels;
extern const LayerKernels kLayerKernels;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
extern const FeedbackKernels kFeedbackKernels;
extern const LayerKernels kLayerKernels;
}  // namespace avx512

namespace {

struct KernelSet {
  const char* name;
  const Kernels* kernels;
  const FeedbackKernels* feedback;
  const LayerKernels* layer;
};

std::vector<KernelSet> find_sets() {
  std::vector<KernelSet> sets;
#ifdef LORABAKE_X86_KERNELS
  // Every processor with AVX2 has F16C, for which not every compiler can ask.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512vnni");
  if (has_avx2 && has_avx512)
    sets.push_back({"avx512", &avx512::kKernels, &avx512::kFeedbackKernels, &avx512::kLayerKernels});
  if (has_avx2) sets.push_back({"avx2", &avx2::kKernels, &avx2::kFeedbackKernels, &avx2::kLayerKernels});
#endif
#ifdef __ARM_NEON
  sets.push_back({"neon", &baseline::kKernels, &baseline::kFeedbackKernels, &baseline::kLayerKernels});
#else
  sets.push_back({"portable", &baseline::kKernels, &baseline::kFeedbackKernels, &baseline::kLayerKernels});
#endif
  return sets;
}

const std::vector<KernelSet>& runnable_sets() {
  static const std::vector<KernelSet> sets = find_sets();
  return sets;
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = *runnable_sets()[hooks::kernel_set()].kernels;
  return chosen;
}

const FeedbackKernels& feedback_kernels() {
  static const FeedbackKernels& chosen = *runnable_sets()[hooks::kernel_set()].feedback;
  return chosen;
}

const LayerKernels& layer_kernels() {
  static const LayerKernels& chosen = *runnable_sets()[hooks::kernel_set()].layer;
  return chosen;
}

const char* kernel_set_name(int index) {
  return index < std::ssize(runnable_sets()) ? runnable_sets()[index].name : nullptr;
}

}  // namespace lorabake
