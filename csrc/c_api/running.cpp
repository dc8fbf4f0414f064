// Running a merge: on one tensor in memory, or on a whole file.

#include "base/cancellation.h"
#include "base/os.h"
#include "c_api/handles.h"
#include "checks/weight_scales.h"
#include "device/cuda/memory.h"
#include "merge/run.h"
#include "output/metadata.h"
#include "output/staging.h"

namespace lorabake::c_api {
namespace {

RunOptions run_options(const lorabake_merge& merge, const lorabake_run_options& given) {
  RunOptions options;
  options.rounding = merge.rounding;
  options.threads = given.threads;
  options.backend = choose_backend(given.backend != nullptr ? given.backend : "auto");
  if (given.progress == nullptr) return options;
  options.progress = [given](const std::string& tensor, int64_t done, int64_t total) {
    if (!given.progress(tensor.c_str(), done, total, given.user_data))
      throw Error(code::kCancelled, "it was cancelled");
  };
  return options;
}

Task task_for(size_t tensor, std::shared_ptr<Sink> sink, int64_t offset) {
  Task task;
  task.tensor = tensor;
  task.sink = std::move(sink);
  task.offset = offset;
  return task;
}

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

// With a stream, the destination is a CUDA device's.
void apply_to_tensor(const lorabake_merge& merge, const Tensor& given, void* destination, size_t size,
                     const lorabake_run_options& options, const CudaStream& stream = nullptr) {
  const auto index = merge.indices.find(given.name());
  if (index == merge.indices.end()) throw Error(code::kInvalidArgument, "the model has no tensor named ", given.name());
  const Tensor& known = merge.bound.tensors()[index->second].tensor;
  const Tensor source = pristine(given, known);
  check_destination(destination, size, source, known);
  // A weight whose bytes the model has was checked when the merge was made.
  if (!has_bytes(known) && lorabake_merge_touches(&merge, known.name().c_str())) check_fp8_is_unscaled(source);
  const bool is_on_device = stream && source.bytes() > 0;
  const auto sink = is_on_device ? device_sink(destination, source.bytes(), stream)
                                 : Sink::memory(destination, source.bytes(), nullptr);
  const Task task = task_for(0, sink, 0);
  const LoraModel model = merge.bound.subset(index->second, source);
  run(model, {task}, run_options(merge, options));
}

// Writes `header`, and behind it the model's data with each tensor in its place; then flushes the file.
void write_model(const lorabake_merge& merge, const std::string& header, int64_t data_offset, int descriptor,
                 const std::string& label, const RunOptions& options) {
  const Source& model = *merge.model_file;
  const std::shared_ptr<Sink> sink = Sink::file(descriptor, label);
  const int64_t shift = std::ssize(header) - data_offset;
  output::size_file(descriptor, model.size() + shift, label);
  sink->write(0, std::ssize(header), reinterpret_cast<const uint8_t*>(header.data()));

  std::vector<Task> tasks;
  int64_t end = data_offset;
  int64_t total = 0;
  const auto copy_padding_up_to = [&](int64_t next) { sink->copy(end + shift, next - end, model, end); };
  for (size_t index = 0; index < merge.bound.tensors().size(); ++index) {
    const Tensor& tensor = merge.bound.tensors()[index].tensor;
    if (tensor.bytes() == 0) continue;
    copy_padding_up_to(tensor.offset());
    tasks.push_back(task_for(index, sink, tensor.offset() + shift));
    end = tensor.offset() + tensor.bytes();
    total += tensor.bytes();
  }
  copy_padding_up_to(model.size());
  run(merge.bound, tasks, options);

  // On a slow disk the flush is the longest part, and can be cancelled too.
  const std::string last = tasks.empty() ? "" : merge.bound.tensors()[tasks.back().tensor].tensor.name();
  const CancellationScope scope(throttle([&] {
    if (options.progress) options.progress(last, total, total);
  }));
  output::flush_file(descriptor, model.size() + shift, label);
}

void write_file(const lorabake_merge& merge, const std::string& path, bool overwrite, const RunOptions& options) {
  if (!merge.model_file) throw Error(code::kInvalidArgument, "only a model from lorabake_model_open can be written");
  const Source& model = *merge.model_file;
  const Header header = read_header(merge.model_file);
  output::Output target;
  target.path = os::path_named(path);
  target.names = {os::name_of(target.path.filename())};
  target.size = model.size();
  target.inputs = {{model.label(), model.descriptor()}};
  for (const auto& adapter : merge.adapter_files) target.inputs.push_back({adapter->label(), adapter->descriptor()});
  target.overwrite = overwrite;

  output::StagedOutput staged(target);
  {
    const output::NewFile file(staged.root() / target.path.filename());
    write_model(merge, output::header_without_stale_keys(header), std::min(header.data_offset, model.size()),
                file.descriptor(), path, options);
  }
  staged.commit();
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

lorabake_status lorabake_merge_write(const lorabake_merge* merge, const char* path, bool overwrite,
                                     const lorabake_run_options* options) {
  return guarded([&] {
    required(merge, "the merge");
    write_file(*merge, required(path, "the output's path"), overwrite, run_options(*merge, read_options(options)));
  });
}
