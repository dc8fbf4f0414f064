#include "merge/run.h"

#include <atomic>
#include <set>

#include "device/device.h"
#include "merge/encoder.h"
#include "merge/feedback_job.h"
#include "merge/fused_job.h"
#include "merge/job.h"
#include "merge/scheduler.h"
#include "quant/codebooks.h"
#include "quant/quantized_layer.h"

namespace lorabake {
namespace {

int64_t output_bytes(const Task& task, const ModelTensor& stored) {
  if (keeps_layer_format(task, stored)) return stored_tensor(stored.tensor).bytes();
  return output_type(task, stored).bytes(element_count(stored.shape));
}

void check_comparable(const Tensor& finished, const ModelTensor& stored) {
  if (finished.elements() != element_count(stored.shape)) {
    throw Error(code::kShapeMismatch, finished.source()->label(), ": ", finished.name(), " is ",
                shape_text(finished.shape()), ", but should be ", shape_text(stored.shape));
  }
  if (!finished.type().decodable)
    throw Error(code::kUnsupported, finished.name(), " is of type ", finished.type().name,
                ", which does not hold weights");
}

void check(const Task& task, const ModelTensor& stored, const RunOptions& options) {
  if (task.sink) task.sink->check(task.offset, output_bytes(task, stored));
  if (is_plain_copy(task, stored)) return;
  const Tensor& input = stored.tensor;
  if (!input.type().decodable)
    throw Error(code::kUnsupported, input.name(), " is of type ", input.type().name, ", which does not hold weights");
  if (task.scale_in) task.scale_in->check(stored);
  if (task.scale_out) task.scale_out->check(stored);
  if (overwrites_its_input(task, input) && output_bytes(task, stored) != stored_tensor(input).bytes()) {
    throw Error(code::kUnsupported, input.name(), " changes its size, and so cannot be merged in place");
  }
  if (task.compare) {
    check_comparable(*task.compare, stored);
  } else if (options.mode != Mode::kPeaks) {
    check_encodable(task, stored, options.rounding);
  }
}

std::vector<Weights> base_weights(const LoraModel& model, const std::vector<Task>& tasks) {
  std::vector<Weights> weights;
  std::set<size_t> read_by_others;
  for (const ModelTensor& stored : model.tensors()) {
    weights.push_back({&stored, stored.tensor, std::nullopt});
    for (const AppliedPatch& applied : stored.patches) {
      if (!applied.bound->spans_tensors) continue;
      for (const Site& site : applied.bound->sites) read_by_others.insert(site.tensor);
    }
  }
  for (const Task& task : tasks) {
    Weights& own = weights[task.tensor];
    if (task.scale_in) task.scale_in->check(*own.stored);
    own.scale = task.scale_in;
    if (read_by_others.contains(task.tensor) && overwrites_its_input(task, own.tensor))
      own.tensor = stored_snapshot(own.tensor);
  }
  return weights;
}

// The kinds of job that have computed a change.
struct UsedJobs {
  std::atomic<bool> has_fused = false;
  std::atomic<bool> has_tiled = false;

  std::string describe(const Device* device) const {
    std::string tiled = device != nullptr && device->has_computed() ? device->name() : "cpu";
    if (!has_fused) return tiled;
    return has_tiled ? "fused+" + tiled : "fused";
  }
};

std::unique_ptr<Job> prepare(const Task& task, const RunContext& context, UsedJobs& used, cuda::StackGuard& stacks) {
  const ModelTensor& stored = *context.weights[task.tensor].stored;
  if (context.options.mode == Mode::kPeaks && stored.tensor.elements() > 0 && stored.tensor.type().decodable)
    return peaks_job(task, context);
  if (is_plain_copy(task, stored)) return copy_job(task, context);
  if (std::unique_ptr<Job> job = (keeps_layer_format(task, stored) ? layer_job : feedback_job)(task, context)) {
    used.has_tiled = true;
    return job;
  }
  std::unique_ptr<Job> fused =
      context.options.backend.allows_fused_kernel ? cuda::fused_job(task, context, stacks) : nullptr;
  (fused ? used.has_fused : used.has_tiled) = true;
  return fused ? std::move(fused) : merge_job(task, context);
}

void build_codebooks(const LoraModel& model, const std::vector<Task>& tasks, const RunOptions& options,
                     const Schedule& schedule) {
  std::set<const Type*> built;
  for (size_t job = 0; job < tasks.size() && options.mode != Mode::kPeaks; ++job) {
    const ModelTensor& stored = model.tensors()[tasks[job].tensor];
    const Type& type = output_type(tasks[job], stored);
    if (tasks[job].compare || is_plain_copy(tasks[job], stored) || !built.insert(&type).second) continue;
    build_codebook(type, [&] { schedule.report(job, 0); }, options.may_abandon_threads);
  }
}

RunResult summarise(const LoraModel& model, const std::vector<Task>& tasks, std::vector<JobOutcome>& outcomes) {
  RunResult result;
  Statistics overall(model.adapter_count());
  for (size_t i = 0; i < tasks.size(); ++i) {
    const Statistics& own = outcomes[i].statistics;
    result.tensors.push_back({own.share(), own.noise(), own.adapter_shares(), std::move(outcomes[i].peaks),
                              std::move(outcomes[i].residual)});
    // Replacing quantized weights "intends" to undo their quantization error too, which no merge can.
    const ModelTensor& stored = model.tensors()[tasks[i].tensor];
    const std::optional<Tensor>& compare = tasks[i].compare;
    const bool is_layer = compare ? layer_behind(*compare) != nullptr : keeps_layer_format(tasks[i], stored);
    if (!stored.is_replaced() || (!is_layer && output_type(tasks[i], stored).bits() >= 16)) overall.add(own);
  }
  result.adapters = overall.adapter_shares();
  return result;
}

}  // namespace

RunResult run(const LoraModel& model, std::vector<Task> tasks, const RunOptions& options) {
  if (options.threads < 0) throw Error(code::kInvalidArgument, "the number of threads cannot be negative");
  hand_over_scales(model, tasks);
  int64_t total_bytes = 0;
  std::set<Sink*> files;
  for (const Task& task : tasks) {
    const ModelTensor& stored = model.tensors().at(task.tensor);
    check(task, stored, options);
    total_bytes += output_bytes(task, stored);
    if (task.sink && task.sink->address() == nullptr) files.insert(task.sink.get());
  }

  const std::optional<DeviceInfo>& chosen = options.backend.device;
  const auto device = chosen ? std::make_unique<Device>(chosen->handle, chosen->name) : nullptr;
  const RunContext context = {options, model.adapter_count(), base_weights(model, tasks), device.get()};
  UsedJobs used;
  cuda::StackGuard stacks;
  std::vector<JobOutcome> outcomes(tasks.size(), {Statistics(model.adapter_count()), {}, {}});
  Schedule schedule;
  schedule.job_count = tasks.size();
  schedule.threads = options.threads;
  schedule.prepare = [&](size_t job) { return prepare(tasks[job], context, used, stacks); };
  schedule.finish = [&](size_t job, const Job& done) { done.finish(outcomes[job]); };
  schedule.report = [&](size_t job, int64_t bytes) {
    if (options.progress)
      options.progress(model.tensors()[tasks[job].tensor].tensor.name(), std::min(bytes, total_bytes), total_bytes);
  };
  if (!files.empty()) schedule.background = [&] { return std::ranges::count_if(files, &Sink::write_back) != 0; };
  build_codebooks(model, tasks, options, schedule);
  run_schedule(schedule);
  RunResult result = summarise(model, tasks, outcomes);
  result.backend = used.describe(device.get());
  if (device) result.warnings = device->warnings();
  return result;
}

}  // namespace lorabake
