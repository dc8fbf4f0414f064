#include "plan/scales.h"

#include <cmath>

namespace lorabake {

void check_scale_is_plain(const std::string& gguf_architecture, const std::string& weight, const std::string& scale) {
  // There the converter has multiplied `router.per_expert_scale` into it.
  if (!gguf_architecture.starts_with("gemma4") || !weight.ends_with(".ffn_down_exps.weight")) return;
  throw Error(code::kUnsupported,
              scale +
                  " is the product of a quantizer's scales and Gemma 4's router's factors, and a change needs them "
                  "apart. Merge into the BF16 or F16 model that it was made from, or into a GGUF of that model.");
}

bool may_outgrow(const Type& type) { return is_among(type.name, {"F8_E4M3", "F8_E5M2"}); }

std::vector<float> raised_scale(std::vector<float> values, const std::vector<float>& peaks, const Type& type) {
  // A peak is the f32 product of a stored value and its scale, so the largest stored value may seem a little over.
  constexpr double kTolerance = 1 + 0x1p-20;
  const double largest = type.name == "F8_E4M3" ? 448 : 57344;
  // No scale helps then, and the encoder refuses it.
  if (!std::ranges::all_of(peaks, [](float peak) { return std::isfinite(peak); })) return values;
  for (size_t block = 0; block < std::min(values.size(), peaks.size()); ++block) {
    const double needed = peaks[block] / largest;
    if (needed <= std::abs(values[block]) * kTolerance) continue;
    const float start = values[block] != 0 ? values[block] : 1;  // a block of zeros may have a scale of zero
    values[block] = std::ldexp(start, static_cast<int>(std::ceil(std::log2(needed / std::abs(start)))));
  }
  return values;
}

}  // namespace lorabake
