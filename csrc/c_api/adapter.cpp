#include <set>

#include "base/limits.h"
#include "base/paths.h"
#include "c_api/handles.h"
#include "trainers/trainers.h"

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

lorabake_adapter checked(OpenedAdapter opened, bool is_by_folder) {
  check_not_refused(opened);
  std::ranges::for_each(opened.weights.tensors, check_finite);
  for (const WeightsFile& side : opened.side_files) std::ranges::for_each(side.tensors, check_finite);
  return {std::make_shared<const OpenedAdapter>(std::move(opened)), is_by_folder};
}

lorabake_adapter open_files(const std::string& path) {
  return checked(open_adapter(paths::trimmed(path), {}), paths::is_folder(path));
}

lorabake_adapter copy_adapter(const std::string& name, std::span<const lorabake_tensor> tensors,
                              const Value& metadata) {
  limit::kTensors.check(std::ssize(tensors), name);
  std::vector<Tensor> copies;
  std::set<std::string> names;
  for (const lorabake_tensor& given : tensors) {
    const Tensor tensor = borrowed_tensor(given, name);
    if (!has_bytes(tensor)) throw Error(code::kInvalidArgument, "the data of ", tensor.name(), " is null");
    if (!names.insert(tensor.name()).second) throw Error(code::kInvalidArgument, tensor.name(), " is given twice");
    copies.push_back(tensor.snapshot());
  }
  return checked(adapter_of(name, name, std::move(copies), metadata), false);
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_adapter_open(const char* path, lorabake_adapter** adapter) {
  return create(adapter, [&] { return open_files(required(path, "the adapter's path")); });
}

lorabake_status lorabake_adapter_create(const char* name, const lorabake_tensor* tensors, size_t count,
                                        const char* const* metadata, lorabake_adapter** adapter) {
  return create(adapter, [&] {
    required(name, "the adapter's name");
    return copy_adapter(name, items(tensors, count, "the array of tensors"), read_metadata(metadata, "the adapter"));
  });
}

void lorabake_adapter_free(lorabake_adapter* adapter) { delete adapter; }
