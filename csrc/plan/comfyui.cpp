#include "plan/comfyui.h"

#include <cmath>

#include "adapter/description.h"
#include "checks/adapter_scales.h"
#include "quant/codec.h"
#include "trainers/modules.h"
#include "trainers/views.h"

namespace lorabake {
namespace {

constexpr double kScaleTolerance = 0.01;

bool are_close(double first, double second) {
  return std::abs(first - second) <= kScaleTolerance * std::max(std::abs(first), std::abs(second));
}

// ComfyUI's scale is the alpha tensor over the rank, or 1.
Names scale_differences(const AdapterData& adapter, const trainers::Layers& layers) {
  const Names linear = {"LoRA", "LoHa", "LoKr"};  // in their scale
  ByName<double> alphas;
  for (const trainers::Layer& layer : layers) {
    if (layer.has("alpha")) alphas.set(layer.name, trainers::single_number(*layer.get("alpha")));
  }
  std::vector<double> ratios;
  bool are_all_linear = true;
  for (const ModuleInfo& info : describe(adapter, false)) {
    if (!starts_with_any(info.algorithm, linear) && !info.algorithm.starts_with("DoRA")) continue;
    are_all_linear &= is_among(info.algorithm, linear);
    const auto rank = static_cast<double>(info.rank.value_or(0));
    const double theirs = rank != 0 && alphas.contains(info.module) ? alphas.get(info.module) / rank : 1;
    if (const double ours = info.scaling.value_or(0); ours != 0) ratios.push_back(theirs / ours);
  }
  if (std::ranges::all_of(ratios, [](double ratio) { return are_close(ratio, 1); })) return {};
  if (std::ranges::count(ratios, 0.0) == std::ssize(ratios)) return {"applies nothing for an alpha of 0"};
  if (are_all_linear && are_close(std::ranges::min(ratios), std::ranges::max(ratios))) {
    return {"takes its scale from alpha tensors alone, so multiply a strength chosen there by " +
            four_digits(ratios[0])};
  }
  return {"takes its scales from alpha tensors alone, which no other strength makes up for"};
}

// |B − Bᵀ|, over all blocks.
double skew_norm(const Tensor& blocks) {
  const Shape& shape = blocks.shape();
  if (shape.size() < 2 || shape.back() != shape[shape.size() - 2]) return NAN;
  const std::vector<float> values = read_values(blocks);
  const int64_t size = shape.back();
  double sum = 0;
  for (int64_t at = 0; at < std::ssize(values); ++at) {
    const int64_t mirrored = at + (at % size - at / size % size) * (size - 1);
    sum += std::pow(values[at] - values[mirrored], 2);
  }
  return std::sqrt(sum);
}

void add_layer_differences(Names& found, const trainers::Layer& layer, double strength) {
  if (const Tensor* blocks = layer.get("oft_blocks")) {
    if (strength != 1)
      found.emplace_back("applies the strength of OFT and BOFT twice, so square a strength chosen there");
    const double limit = layer.has("alpha") ? trainers::single_number(*layer.get("alpha")) * (1 + kScaleTolerance) : 0;
    if (limit > 0 && limit < skew_norm(*blocks)) {
      found.emplace_back("limits a rotation to alpha, not to alpha times the rows, and so shows less of it");
    }
    if (blocks->shape().size() == 3 && layer.has("rescale")) found.emplace_back("ignores OFT's rescale");
  }
  if (layer.has("magnitude") || layer.has(trainers::kMagnitude))
    found.emplace_back("ignores DoRA's magnitudes under this name");
  if (layer.has("dora_scale") && layer.get("dora_scale")->rows() > 1) {
    found.emplace_back("divides DoRA's rows by the base's norms, not by the adapted weight's");
  }
  if (layer.has("set_weight") && strength != 1) found.emplace_back("replaces a weight in full at any strength");
}

}  // namespace

Warnings comfyui_warnings(const AdapterData& adapter, double strength) {
  if (strength == 0) return {};
  const trainers::Layers layers = trainers::group_by_layer(adapter.tensors);
  Names found = scale_differences(adapter, layers);
  for (const trainers::Layer& layer : layers) add_layer_differences(found, layer, strength);
  if (found.empty()) return {};
  return {Warning(cat(adapter.name, " is merged as it was trained, and looks different in ComfyUI 0.33. That program ",
                      joined(distinct(found), "; it "), "."))};
}

}  // namespace lorabake
