#include "plan/coarse_types.h"

#include "base/phrases.h"
#include "base/text.h"
#include "merge/encoder.h"
#include "merge/run.h"
#include "plan/findings.h"
#include "quant/codec.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

bool is_coarse(const Type& type) { return find_codec(type) == nullptr; }

const char* with_smaller_blocks(std::string_view name) {
  if (is_among(name, {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"})) return "IQ4_NL";
  if (is_among(name, {"Q2_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0"})) return "Q4_0";
  return name == "Q4_K" ? "Q5_0" : name == "Q5_K" ? "Q5_1" : name == "Q6_K" ? "Q8_0" : "F16";
}

struct CoarseTrial {
  const LoraModel& model;
  const RunOptions& options;
  std::vector<Task> tasks = {};

  const ModelTensor& stored(const Task& task) const { return model.tensors()[task.tensor]; }
  const Type& type_of(const Task& task) const { return output_type(task, stored(task)); }
  const Type& type_under(const Task& task, const Type& wanted) const {
    return widened(stored(task).shape, type_of(task), wanted);
  }

  std::vector<Share> shares() const {
    std::vector<Task> tried = tasks;
    for (Task& task : tried) {
      const Shape& shape = stored(task).shape;
      if (!task.importance.empty() || !type_of(task).needs_importance) continue;
      task.importance.assign(element_count(shape) / (shape.size() > 1 ? shape[shape.size() - 2] : 1), 1);
    }
    return run(model, std::move(tried), options).adapters;
  }

  bool is_kept_by(const Type& wanted) const {
    // Any unbiased rounding keeps a change on average. It keeps the model too only if it adds no more noise than this,
    // which is about that of a 4-bit quantization.
    static constexpr double kMostNoise = 0.15;
    std::vector<Task> wider = tasks;
    for (Task& task : wider) {
      task.type = &type_under(task, wanted);
      if (is_coarse(*task.type)) return false;
    }
    const RunResult result = run(model, std::move(wider), options);
    return std::ranges::none_of(result.tensors, [](const TensorResult& own) { return own.noise > kMostNoise; }) &&
           std::ranges::count(result.adapters, verdicts::kLost, verdict) == 0;
  }

  Error loss_of(const std::string& adapter, const std::vector<Task>& all) const {
    const Type* wider = &type_named("F32");
    for (const char* name : {"Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"}) {
      if (!is_kept_by(type_named(name))) continue;
      wider = &type_named(name);
      break;
    }
    std::set<std::string> types;
    for (const Task& task : tasks) types.insert(type_of(task).name);
    double cost = 0;
    double total = 0;
    for (const Task& task : all) {
      const auto bytes = [&](const Type& type) {
        return static_cast<double>(type.bytes(element_count(stored(task).shape)));
      };
      total += bytes(type_of(task));
      if (!stored(task).patches.empty()) cost += bytes(type_under(task, *wider)) - bytes(type_of(task));
    }
    return Error(code::kAdapterLost,
                 cat(adapter, " would be lost: the steps of ", joined({types.begin(), types.end()}, ", "),
                     " are too coarse for its change. The smallest type that keeps it is ", wider->name,
                     ", which adds ", with_decimals(cost / 1e6, 2), " MB (", percent(cost / total), ")"))
        .with(remedy::kMergedType, lower_case(wider->name));
  }
};

}  // namespace

const Type& fitting_type(const Shape& shape, const Type& wanted) {
  for (const Type* type : {&wanted, &type_named(with_smaller_blocks(wanted.name))}) {
    if ((shape.empty() ? 1 : shape.back()) % type->block_weights == 0) return *type;
  }
  return type_named("F16");
}

const Type& widened(const Shape& shape, const Type& own, const Type& wanted) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): every type lives in a static table
  return wanted.bits() <= own.bits() || (shape.size() < 2 && wanted.is_blocked()) ? own : fitting_type(shape, wanted);
}

void check_coarse_types(const Bound& bound, const std::vector<Task>& tasks, RunOptions options) {
  options.mode = Mode::kSample;
  CoarseTrial trial = {bound.model, options};
  Names names;
  for (const Task& task : tasks) {
    const ModelTensor& stored = trial.stored(task);
    if (stored.patches.empty() || !trial.type_of(task).decodable || !is_coarse(trial.type_of(task))) continue;
    names.push_back(stored.tensor.name());
    // A float weight lies anywhere between the points of the grid, so nothing pulls it back.
    if (stored.tensor.type().is_blocked() || options.rounding == Rounding::kStochastic) trial.tasks.push_back(task);
  }
  if (trial.tasks.empty() || options.rounding == Rounding::kNearest) return;
  if (options.rounding == Rounding::kStochastic) {
    throw Error(code::kUnsupported,
                cat(first_of(names), ": ", trial.type_of(trial.tasks[0]).name, " has no stochastic rounding"))
        .with(remedy::kAutoRounding)
        .with(remedy::kWiderType);
  }
  const std::vector<Share> shares = trial.shares();
  for (size_t adapter = 0; adapter < shares.size(); ++adapter) {
    if (!is_among(verdict(shares[adapter]), {"", verdicts::kPresent}))
      throw trial.loss_of(bound.adapters[adapter].opened->name, tasks);
  }
}

}  // namespace lorabake
