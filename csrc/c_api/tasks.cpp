#include "c_api/tasks.h"

#include "merge/encoder.h"
#include "merge/run.h"
#include "plan/coarse_types.h"
#include "plan/imatrix.h"
#include "plan/scales.h"
#include "quant/codec.h"

namespace lorabake::c_api {
namespace {

Task task_for(size_t tensor) {
  Task task;
  task.tensor = tensor;
  return task;
}

void check_can_change(const Plan& plan, size_t index) {
  const ModelTensor& stored = plan.stored(index);
  const Tensor& tensor = stored.tensor;
  if (stored.shape != tensor.shape()) {
    throw Error(code::kUnsupported, "an adapter enlarges ", tensor.name(), " from ", shape_text(tensor.shape()), " to ",
                shape_text(stored.shape), ", and this library keeps every shape")
        .with(remedy::kUseCommand);
  }
  for (const size_t other : tensors_read_by(plan, index)) {
    const Tensor& needed = plan.stored(other).tensor;
    if (other == index || has_bytes(needed)) continue;
    throw Error(code::kUnsupported, "the change of ", tensor.name(), " needs the weights of ", needed.name(),
                " too. Give that tensor's data to lorabake_model_create, or use lorabake_model_open");
  }
  const bool needs_trial =
      plan.rounding == Rounding::kAuto && tensor.type().decodable && find_codec(tensor.type()) == nullptr;
  if (needs_trial && !has_bytes(tensor) && !stored.is_replaced()) {
    throw Error(code::kAdapterLost, tensor.name(), " is ", tensor.type().name,
                ", which can only be rounded to nearest, and only its weights show whether that loses the adapter. "
                "Give its data to lorabake_model_create, or use lorabake_model_open");
  }
}

void add_scales(Plan& plan, Task& task, const Model& model, const WeightScales& scales) {
  const ModelTensor& stored = plan.stored(task.tensor);
  const auto note = [&](const Tensor& scale, bool is_of_layer) {
    plan.scales.emplace(plan.bound.model.index_of(stored.role, scale.name()), Plan::Scale{task.tensor, is_of_layer});
  };
  if (const QuantizedLayer* layer = layer_behind(stored.tensor)) {
    for (const Tensor& scale : layer->scale_tensors()) note(scale, true);
  } else if (const std::optional<WeightScale> scale = scales.read(stored.tensor)) {
    check_scale_is_plain(model.view.gguf_architecture(), stored.tensor.name(), scale->tensor.name());
    task.scale_in = task.scale_out = ValueScale{scale->values, scale->block_rows, scale->block_columns};
    if (may_outgrow(stored.tensor.type())) note(scale->tensor, false);
  } else if (!model.is_file() && has_bytes(stored.tensor)) {
    check_fp8_is_unscaled(stored.tensor);
  }
}

void add_importance(Plan& plan) {
  const ImportanceMatrix matrix(plan.imatrix_path, {});
  Names encoded;
  Names all;
  for (auto& [index, task] : plan.tasks) {
    const Tensor& tensor = plan.stored(index).tensor;
    if (!tensor.type().is_blocked()) continue;
    task.importance = matrix.columns(encoded.emplace_back(tensor.name()), tensor.shape());
  }
  for (const ModelTensor& stored : plan.bound.model.tensors()) all.push_back(stored.tensor.name());
  append(plan.warnings, matrix.check_covers(encoded, all));
}

class DiscardingSink final : public Sink {
 public:
  void write(int64_t /*offset*/, int64_t /*size*/, const uint8_t* /*data*/) override {}
  void check(int64_t /*offset*/, int64_t /*size*/) const override {}
};

}  // namespace

void add_tasks(Plan& plan) {
  std::vector<Task> with_bytes;
  for (const auto& model : plan.models) {
    const WeightScales scales = model->files.view.scales();
    for (const auto& [name, tensor] : model->view.tensors) {
      const size_t index = plan.bound.model.index_of(model->view.role, name);
      if (plan.stored(index).patches.empty()) continue;
      check_can_change(plan, index);
      add_scales(plan, plan.tasks.emplace(index, task_for(index)).first->second, *model, scales);
    }
  }
  for (const auto& [index, scale] : plan.scales) {
    if (!plan.tasks.contains(index)) continue;
    throw Error(code::kUnsupported, plan.stored(index).tensor.name(), " can change only together with ",
                plan.stored(scale.weight).tensor.name());
  }
  if (!plan.imatrix_path.empty()) add_importance(plan);
  for (size_t index = 0; index < plan.bound.model.tensors().size(); ++index) {
    if (has_bytes(plan.stored(index).tensor))
      with_bytes.push_back(plan.tasks.contains(index) ? plan.tasks.at(index) : task_for(index));
  }
  RunOptions trial;
  trial.rounding = plan.rounding;
  check_coarse_types(plan.bound, with_bytes, trial);
  for (const auto& [index, task] : plan.tasks) check_encodable(task, plan.stored(index), plan.rounding);
}

std::vector<size_t> tensors_read_by(const Plan& plan, size_t tensor) {
  std::vector<size_t> found = {tensor};
  std::set<size_t> seen = {tensor};
  std::set<const BoundPatch*> followed;
  for (size_t next = 0; next < found.size(); ++next) {
    for (const AppliedPatch& applied : plan.stored(found[next]).patches) {
      if (!applied.bound->spans_tensors || !followed.insert(applied.bound.get()).second) continue;
      for (const Site& site : applied.bound->sites) {
        if (seen.insert(site.tensor).second) found.push_back(site.tensor);
      }
    }
  }
  return found;
}

RunOptions run_options(const Plan& plan, const lorabake_run_options& given) {
  RunOptions options;
  options.rounding = plan.rounding;
  options.threads = given.threads;
  options.backend = choose_backend(given.backend != nullptr ? given.backend : "auto");
  if (given.progress == nullptr) return options;
  options.progress = [given](const std::string& tensor, int64_t done, int64_t total) {
    if (!given.progress(tensor.c_str(), done, total, given.user_data))
      throw Error(code::kCancelled, "it was cancelled");
  };
  return options;
}

Work::Work(const Plan& plan, const std::vector<size_t>& tensors, const RunOptions& options) : plan_(plan) {
  for (const size_t tensor : tensors) {
    places_.emplace(tensor, tasks_.size());
    tasks_.push_back(plan.tasks.contains(tensor) ? plan.tasks.at(tensor) : task_for(tensor));
  }
  std::vector<size_t> at_risk;  // the scales
  std::vector<Task> weights;
  int64_t total = 0;
  for (const Task& task : tasks_) total += stored_tensor(plan.stored(task.tensor).tensor).bytes();
  for (const auto& [index, scale] : plan.scales) {
    if (scale.is_of_layer || !places_.contains(scale.weight)) continue;
    at_risk.push_back(index);
    weights.push_back(plan.tasks.at(scale.weight));
  }
  if (weights.empty()) return;
  RunOptions peaks;
  peaks.mode = Mode::kPeaks;
  peaks.threads = options.threads;
  // It can be cancelled, but counts as no progress.
  if (options.progress)
    peaks.progress = [&](const std::string& name, int64_t, int64_t) { options.progress(name, 0, total); };
  const RunResult result = run(plan.bound.model, weights, peaks);
  for (size_t each = 0; each < weights.size(); ++each) {
    std::optional<ValueScale>& scale = tasks_[places_.at(weights[each].tensor)].scale_out;
    if (!scale) continue;
    const std::vector<float> values =
        raised_scale(scale->values, result.tensors[each].peaks, plan.stored(weights[each].tensor).tensor.type());
    if (values == scale->values) continue;
    scale->values = values;
    const Tensor& stored = plan.stored(at_risk[each]).tensor;
    std::vector<uint8_t>& bytes = raised_[at_risk[each]] = std::vector<uint8_t>(stored.bytes());
    if (!stored.type().encodable ||
        !quantize(stored.type(), values.data(), bytes.data(), 1, std::ssize(values), nullptr)) {
      throw Error(code::kOverflow, "the raised values of ", stored.name(), " do not fit ", stored.type().name)
          .with(remedy::kLowerStrength);
    }
  }
}

void Work::direct(size_t tensor, const std::shared_ptr<Sink>& sink, int64_t offset) {
  if (const auto raised = raised_.find(tensor); raised != raised_.end()) {
    return sink->write(offset, std::ssize(raised->second), raised->second.data());
  }
  Task& task = tasks_[places_.at(tensor)];
  task.sink = sink;
  task.offset = offset;
  // A layer's codes and scales are written together, or not at all.
  const auto scale = plan_.scales.find(tensor);
  const size_t weight = scale != plan_.scales.end() ? scale->second.weight : tensor;
  const QuantizedLayer* layer = plan_.tasks.contains(weight) ? layer_behind(plan_.stored(weight).tensor) : nullptr;
  if (layer == nullptr) return;
  std::vector<Tensor> parts = layer->scale_tensors();
  parts.push_back(layer->codes);
  for (const Tensor& part : parts) {
    Task& other = tasks_[places_.at(plan_.bound.model.index_of(plan_.stored(weight).role, part.name()))];
    if (!other.sink) other.sink = std::make_shared<DiscardingSink>();
  }
}

}  // namespace lorabake::c_api
