// Applying a merge to one tensor in memory.

#include "c_api/tasks.h"
#include "device/cuda/memory.h"
#include "merge/run.h"

namespace lorabake::c_api {
namespace {

// ggml forgets leading axes of size 1.
Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// The bytes to start from, in the shape that the model knows.
Tensor pristine(const Tensor& given, const Tensor& known) {
  if (&given.type() != &known.type() || squeezed(given.shape()) != squeezed(known.shape())) {
    throw Error(code::kInvalidArgument, given.name(), " is given as ", given.type().name, " ",
                shape_text(given.shape()), ", but the model's is ", known.type().name, " ", shape_text(known.shape()));
  }
  if (has_bytes(given)) return {known.name(), known.type(), known.shape(), given.source(), 0};
  if (has_bytes(known)) return known;
  throw Error(code::kInvalidArgument, "the data of ", given.name(), " is null, and the model has none for it either");
}

bool overlaps(const Tensor& tensor, const void* destination, int64_t size) {
  if (tensor.source()->address() == nullptr) return false;
  const auto first = reinterpret_cast<uintptr_t>(tensor.source()->address());
  const auto second = reinterpret_cast<uintptr_t>(destination);
  return first < second + size && second < first + tensor.bytes();
}

void check_destination(const void* destination, size_t size, const Tensor& source, const Tensor& known) {
  const auto invalid = [&](const auto&... why) {
    return Error(code::kInvalidArgument, "the destination of ", source.name(), why...);
  };
  if (destination == nullptr && source.bytes() > 0) throw invalid(" is null");
  if (size < static_cast<uint64_t>(source.bytes())) {
    throw invalid(" holds ", size, " bytes, but the tensor takes ", source.bytes());
  }
  if (overlaps(known, destination, source.bytes())) {
    throw invalid(" is the model's pristine data; to merge in place, create the model without data");
  }
  if (destination != source.source()->address() && overlaps(source, destination, source.bytes())) {
    throw invalid(" overlaps a part of its source");
  }
}

using CudaStream = std::shared_ptr<cuda::Stream>;

// The same bytes, read through CUDA if they are a device's.
Tensor on_its_device(const Tensor& tensor, const CudaStream& stream) {
  const uint8_t* address = tensor.source()->address();
  if (address == nullptr || !cuda::runtime().device_of(address)) return tensor;
  const auto source = cuda::source({address, tensor.bytes(), stream, nullptr}, tensor.source()->label());
  return {tensor.name(), tensor.type(), tensor.shape(), source, 0};
}

std::shared_ptr<Sink> device_sink(void* destination, int64_t size, const CudaStream& stream) {
  const cuda::Memory memory(destination, size, stream, nullptr);
  // To the pipeline's threads, cudaStreamPerThread would mean another stream than to this one.
  cuda::runtime().wait(memory.queue());
  return cuda::sink(memory);
}

// For a tensor that has a scale, is one, or takes the weights of one that has. Codes and scales are asked for one by
// one, and must agree: so each comes from the model's own bytes, on the CPU. False for any other tensor.
bool apply_with_scales(const Plan& plan, size_t tensor, const std::shared_ptr<Sink>& sink, RunOptions options) {
  const auto scale = plan.scales.find(tensor);
  std::vector<size_t> tensors = tensors_read_by(plan, scale != plan.scales.end() ? scale->second.weight : tensor);
  const auto is_scaled = [&](size_t each) {
    return plan.tasks.contains(each) && (plan.tasks.at(each).scale_in || layer_behind(plan.stored(each).tensor));
  };
  if (std::ranges::none_of(tensors, is_scaled)) return false;
  for (const auto& [index, own] : plan.scales) {
    if (own.weight == tensors.front()) tensors.push_back(index);
  }
  options.backend = choose_backend("cpu");
  Work work(plan, tensors, options);
  work.direct(tensor, sink, 0);
  std::vector<Task> tasks = work.tasks();
  if (scale != plan.scales.end() && !scale->second.is_of_layer) {
    std::erase_if(tasks, [&](const Task& task) { return task.tensor != tensor; });
  }
  run(plan.bound.model, tasks, options);
  return true;
}

// With a stream, the destination is a CUDA device's.
void apply_to_tensor(const lorabake_merge& merge, const Tensor& given, void* destination, size_t size,
                     const lorabake_run_options& options, const CudaStream& stream = nullptr) {
  const auto index = merge.indices.find(given.name());
  if (index == merge.indices.end()) throw Error(code::kInvalidArgument, "the model has no tensor named ", given.name());
  const Plan& plan = *merge.plan;
  const Tensor& known = stored_tensor(plan.stored(index->second).tensor);
  const Tensor source = pristine(given, known);
  check_destination(destination, size, source, known);
  // A weight whose bytes the model has was checked when the merge was made.
  if (!has_bytes(known) && plan.touches(index->second)) check_fp8_is_unscaled(source);
  const bool is_on_device = stream && source.bytes() > 0;
  const auto sink = is_on_device ? device_sink(destination, source.bytes(), stream)
                                 : Sink::memory(destination, source.bytes(), nullptr);
  const RunOptions chosen = run_options(plan, options);
  if (apply_with_scales(plan, index->second, sink, chosen)) return;
  Task task = plan.tasks.contains(index->second) ? plan.tasks.at(index->second) : Task();
  task.tensor = 0;
  task.sink = sink;
  run(plan.bound.model.subset(index->second, source), {task}, chosen);
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_merge_apply(const lorabake_merge* merge, const lorabake_tensor* source, void* destination,
                                     size_t size, const lorabake_run_options* options) {
  return guarded([&] {
    required(merge, "the merge");
    const lorabake::Tensor given = borrowed_tensor(*required(source, "the source"), "the model");
    apply_to_tensor(*merge, given, destination, size, read_options(options));
  });
}

lorabake_status lorabake_merge_apply_cuda(const lorabake_merge* merge, const lorabake_tensor* source, void* destination,
                                          size_t size, void* stream, const lorabake_run_options* options) {
  return guarded([&] {
    required(merge, "the merge");
    const auto own = std::make_shared<lorabake::cuda::Stream>();
    own->handle = stream;
    const lorabake::Tensor given = on_its_device(borrowed_tensor(*required(source, "the source"), "the model"), own);
    apply_to_tensor(*merge, given, destination, size, read_options(options), own);
  });
}
