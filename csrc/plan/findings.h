// Reading a run's measurements: is an adapter in the result, lost, or there twice? And does noise drown it?
#pragma once

#include "merge/task.h"
#include "plan/bound.h"

namespace lorabake {

namespace verdicts {
inline constexpr std::string_view kPresent = "present";
inline constexpr std::string_view kLost = "lost";

inline constexpr double kLostBelow = 0.6;
inline constexpr double kDoubledAbove = 1.5;
// Rounding noise moves `kept`, much so in a small tensor. A verdict must stand this many standard errors clear of it.
inline constexpr double kStandardErrors = 3;
}  // namespace verdicts

// One of those two, "doubled" or "inconclusive". Empty where nothing was measured.
std::string_view verdict(const Share& share);

// |D| / |W| of a few of a denoiser's coarse tensors, by the tensor's index.
using Changes = std::map<size_t, double>;
// It must precede the run, while the weights are still the base.
Changes measure_changes(const Bound& bound, const std::vector<Task>& tasks, int threads);

// Of adapters that the run of these tasks has lost, or that changed nothing.
Warnings loss_warnings(const Bound& bound, const std::vector<Task>& tasks, const RunResult& result, Rounding rounding);
// Where there are none of those: of rounding noise that can drown an effect, which `kept` does not show.
Warnings noise_warnings(const Bound& bound, const std::vector<Task>& tasks, const RunResult& result,
                        const Changes& changes);

}  // namespace lorabake
