#include <filesystem>
#include <set>

#include "base/limits.h"
#include "base/os.h"
#include "c_api/handles.h"
#include "checks/downloads.h"
#include "checks/standalone_adapter.h"

namespace lorabake::c_api {
namespace {

// Throws for NaN or infinity. A merge would find it too, but only after changing the tensors before it. An alpha that
// is used is checked when it is bound, and one that is not may be infinite.
void check_finite(const Tensor& tensor) {
  constexpr int64_t kChunk = 1 << 18;
  if (tensor.elements() == 1 && tensor.name().ends_with(".alpha")) return;
  for (int64_t begin = 0; begin < tensor.elements() && tensor.type().decodable; begin += kChunk) {
    FactorLoader::read_rows(tensor, Range{begin, begin + kChunk}.intersect({0, tensor.elements()}), 1);
  }
}

lorabake_adapter open_adapter(const std::string& path) {
  if (std::error_code unreadable; std::filesystem::is_directory(os::path_named(path), unreadable)) {
    throw Error(code::kInvalidFile, path, " is a folder, and this library reads single files")
        .with(remedy::kConvertAdapter);
  }
  Header header = open_tensor_file(path);
  const bool is_gguf = header.format == Format::kGguf;
  AdapterData data = is_gguf ? gguf_adapter(path, header) : AdapterData{path, std::move(header.tensors), {}, {}, {}};
  std::vector<Warning> warnings = check_stands_alone(data, header.metadata, is_gguf ? "" : path);
  // As they are stored, since a transposed one is slow to read in parts.
  std::ranges::for_each(is_gguf ? header.tensors : data.tensors, check_finite);
  return {std::move(data), std::move(warnings), header.source};
}

Value read_metadata(const char* const* entry) {
  Value::Object members;
  for (; entry != nullptr && *entry != nullptr; entry += 2) {
    limit::kMetadataEntries.check(std::ssize(members) + 1, "the adapter");
    members.push_back({entry[0], {std::string(required(entry[1], "a value of the metadata"))}});
  }
  return {std::move(members)};
}

lorabake_adapter copy_adapter(const std::string& name, std::span<const lorabake_tensor> tensors,
                              const Value& metadata) {
  limit::kTensors.check(std::ssize(tensors), name);
  AdapterData data = {name, {}, {}, {}, {}};
  std::set<std::string> names;
  for (const lorabake_tensor& given : tensors) {
    const Tensor tensor = borrowed_tensor(given, name);
    if (!has_bytes(tensor)) throw Error(code::kInvalidArgument, "the data of ", tensor.name(), " is null");
    if (!names.insert(tensor.name()).second) throw Error(code::kInvalidArgument, tensor.name(), " is given twice");
    data.tensors.push_back(tensor.snapshot());
  }
  std::vector<Warning> warnings = check_stands_alone(data, metadata, "");
  std::ranges::for_each(data.tensors, check_finite);
  return {std::move(data), std::move(warnings), nullptr};
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_adapter_open(const char* path, lorabake_adapter** adapter) {
  return create(adapter, [&] { return open_adapter(required(path, "the adapter's path")); });
}

lorabake_status lorabake_adapter_create(const char* name, const lorabake_tensor* tensors, size_t count,
                                        const char* const* metadata, lorabake_adapter** adapter) {
  return create(adapter, [&] {
    required(name, "the adapter's name");
    return copy_adapter(name, items(tensors, count, "the array of tensors"), read_metadata(metadata));
  });
}

void lorabake_adapter_free(lorabake_adapter* adapter) { delete adapter; }
