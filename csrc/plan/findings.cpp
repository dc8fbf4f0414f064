#include "plan/findings.h"

#include "adapter/description.h"
#include "base/cancellation.h"
#include "base/phrases.h"
#include "merge/encoder.h"
#include "merge/run.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

constexpr double kFineBits = 8;

// A task, with what it makes of its tensor.
struct Outcome {
  Outcome(const Bound& bound, const Task& task)
      : stored(bound.model.tensors()[task.tensor]),
        is_layer(keeps_layer_format(task, stored)),
        type(is_layer ? stored_tensor(stored.tensor).type() : output_type(task, stored)) {}

  // Whether it changes, and stays below `bits` without being narrowed. Narrowing asks for its noise.
  bool stays_below(double bits) const {
    return !stored.patches.empty() && stored.tensor.type().bits() <= type.bits() && type.bits() < bits;
  }

  const ModelTensor& stored;
  bool is_layer;
  const Type& type;
};

// Other patches, such as a few trained tokens, may well change none of the rows that are measured.
bool has_only_products(const BoundAdapter& adapter) {
  return std::ranges::all_of(adapter.binding.algorithms,
                             [](const std::string& name) { return is_among(name, {"LoRA", "LoHa", "LoKr"}); });
}

// Names the cause, unless that is a config's scale, of which the adapter has its own warning.
Warnings zero_change_warnings(const BoundAdapter& adapter) {
  const AdapterData& data = adapter.resolved->data;
  if (std::ranges::any_of(describe(data, false),
                          [](const ModuleInfo& info) { return info.scaling.value_or(0) != 0; })) {
    return {
        Warning(adapter.opened->name + " changes nothing, since its factors multiply to zero. It may be untrained.")};
  }
  return data.scalings.empty()
             ? Warnings{Warning(adapter.opened->name + " changes nothing, since its scale tensors are 0.")}
             : Warnings();
}

// The tensors that have lost the adapter, if they are too many to be chance: one in twenty of those measured.
Names losing_tensors(const Bound& bound, const std::vector<Task>& tasks, const RunResult& result, size_t adapter) {
  Names lost;
  size_t measured = 0;
  for (size_t task = 0; task < tasks.size(); ++task) {
    const std::string_view found = verdict(result.tensors[task].adapters[adapter]);
    measured += found.empty() ? 0 : 1;
    if (found == verdicts::kLost) lost.push_back(bound.model.tensors()[tasks[task].tensor].tensor.name());
  }
  return 20 * lost.size() >= measured ? lost : Names();
}

// Only a heavy adapter outweighs its noise in a denoiser.
Warnings denoiser_noise_warnings(const Bound& bound, const std::vector<Task>& tasks, const RunResult& result,
                                 const Changes& changes) {
  // Above this, the measured denoiser lost over a third of the effect on a single prediction: see docs/rounding.md.
  constexpr double kDrowningRatio = 4;
  std::vector<std::pair<double, bool>> ratios;
  for (size_t task = 0; task < tasks.size(); ++task) {
    const auto change = changes.find(tasks[task].tensor);
    if (change != changes.end())
      ratios.emplace_back(result.tensors[task].noise.value_or(0) / change->second,
                          Outcome(bound, tasks[task]).is_layer);
  }
  std::ranges::sort(ratios);
  if (ratios.empty() || ratios[ratios.size() / 2].first <= kDrowningRatio) return {};
  const auto [median, is_layer] = ratios[ratios.size() / 2];
  return {Warning(cat("The change is small for so coarse a type, and rounding it in added noise of ",
                      with_decimals(median, 1),
                      " times its size. Images can then differ visibly from the live adapter's, even where all of its "
                      "change is kept"))
              .with(remedy::kMergedType, is_layer ? "bf16" : "q8_0")
              .with(remedy::kInWords, "start from a finer base")};
}

}  // namespace

std::string_view verdict(const Share& share) {
  using namespace verdicts;
  if (!share.kept) return "";
  const double kept = *share.kept;
  const double doubt = kStandardErrors * share.standard_error.value_or(0);
  if (kept + doubt < kLostBelow) return kLost;
  if (kept - doubt > kDoubledAbove) return "doubled";
  // Present means that it can be told from both nothing and twice.
  return kept - doubt > 0 && kept + doubt < 2 && kept >= kLostBelow && kept <= kDoubledAbove ? kPresent
                                                                                             : "inconclusive";
}

// The base's error as a result is the change.
Changes measure_changes(const Bound& bound, const std::vector<Task>& tasks, int threads) {
  constexpr int64_t kMostMeasured = 5;
  if (!bound.layout->has_denoiser) return {};
  std::vector<size_t> coarse;
  for (const Task& task : tasks) {
    const Outcome outcome(bound, task);
    const ModelTensor& stored = outcome.stored;
    const bool stays = outcome.is_layer ? !stored.patches.empty() && stored_bits(stored.tensor) < kFineBits
                                        : outcome.stays_below(kFineBits) && stored.shape == stored.tensor.shape();
    if (stays) coarse.push_back(task.tensor);
  }
  std::vector<Task> few;
  for (size_t index = 0; index < coarse.size(); index += divide_up(std::ssize(coarse), kMostMeasured)) {
    few.emplace_back().tensor = coarse[index];
    few.back().compare = bound.model.tensors()[coarse[index]].tensor;
  }
  if (few.empty()) return {};
  RunOptions options;
  options.threads = threads;
  options.progress = [](const std::string&, int64_t, int64_t) { cancellation_point(); };
  const RunResult result = run(bound.model, few, options);
  Changes changes;
  for (size_t task = 0; task < few.size(); ++task) {
    if (const double size = result.tensors[task].noise.value_or(0); size != 0) changes[few[task].tensor] = size;
  }
  return changes;
}

Warnings loss_warnings(const Bound& bound, const std::vector<Task>& tasks, const RunResult& result, Rounding rounding) {
  bool are_all_wide = true;
  std::set<size_t> applied;
  for (size_t task = 0; task < tasks.size(); ++task) {
    const Outcome outcome(bound, tasks[task]);
    applied.merge(outcome.stored.adapters());
    if (!outcome.stored.patches.empty() && result.tensors[task].share.kept) are_all_wide &= outcome.type.bits() >= 16;
  }
  const auto with_remedies = [&](const std::string& problem) {
    const Warning warning =
        rounding == Rounding::kAuto ? Warning(problem) : Warning(problem).with(remedy::kAutoRounding);
    return warning.with(remedy::kMergedType, are_all_wide ? "f32" : "f16");
  };
  Warnings warnings;
  for (const size_t index : applied) {
    const BoundAdapter& adapter = bound.adapters[index];
    const Share& share = result.adapters[index];
    const std::string lost = adapter.opened->name + " was largely lost in rounding";
    if (verdict(share) == verdicts::kLost) {
      warnings.push_back(with_remedies(cat(lost, ": ", percent(share.kept.value_or(0)), " of its change is there")));
    } else if (!share.kept && has_only_products(adapter)) {
      append(warnings, zero_change_warnings(adapter));
    } else if (const Names tensors = losing_tensors(bound, tasks, result, index); !tensors.empty()) {
      warnings.push_back(with_remedies(cat(lost, " in ", first_of(tensors))));
    }
  }
  return warnings;
}

// In a language model, a large change all but quantizes the weights a second time. The median tensor tells.
Warnings noise_warnings(const Bound& bound, const std::vector<Task>& tasks, const RunResult& result,
                        const Changes& changes) {
  // Each one that was measured above this lost a third or more of the adapter's effect: see docs/rounding.md.
  constexpr double kDrowningNoise = 0.055;
  if (bound.layout->has_denoiser) return denoiser_noise_warnings(bound, tasks, result, changes);
  std::vector<double> noises;
  bool has_layers = false;
  for (size_t task = 0; task < tasks.size(); ++task) {
    const Outcome outcome(bound, tasks[task]);
    const double noise = result.tensors[task].noise.value_or(0);
    if (outcome.stored.patches.empty() || result.tensors[task].share.kept.value_or(0) == 0 || noise == 0) continue;
    const bool is_narrow = outcome.stored.tensor.type().is_blocked() && outcome.stays_below(type_named("Q8_0").bits());
    const bool has_integer_codes = outcome.is_layer && !outcome.type.decodable;
    has_layers |= has_integer_codes;
    noises.push_back(is_narrow || has_integer_codes ? noise : 0);
  }
  std::ranges::sort(noises);
  if (noises.empty() || noises[noises.size() / 2] <= kDrowningNoise) return {};
  Warning warning =
      Warning(cat("The change is large for so coarse a type, and rounding it in added noise of ",
                  percent(noises[noises.size() / 2], 1),
                  " of the weights. That much can drown an adapter's effect, even where all of its change is kept"))
          .with(remedy::kMergedType, has_layers ? "bf16" : "q8_0");
  if (!bound.views.front().llama_cpp_architecture().empty()) warning = warning.with(remedy::kCalibrateAuto);
  return {warning.with(remedy::kInWords, "start from a finer base")};
}

}  // namespace lorabake
