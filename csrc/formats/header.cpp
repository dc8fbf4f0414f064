#include "formats/header.h"

#include <bit>
#include <map>

#include "base/error.h"

namespace lorabake {
namespace {

static_assert(std::endian::native == std::endian::little, "both formats are read as the host's own byte order");

Tensor reshaped(const Tensor& tensor, const Value::Array& sizes) {
  Shape shape;
  for (const Value& size : sizes) shape.push_back(size.as<int64_t>() != nullptr ? *size.as<int64_t>() : 0);
  if (element_count(shape) != tensor.elements()) {
    throw Error(code::kInvalidFile, tensor.source()->label(), ": the recorded shape ", shape_text(shape),
                " does not fit ", tensor.name(), " ", shape_text(tensor.shape()));
  }
  return {tensor.name(), tensor.type(), shape, tensor.source(), tensor.offset()};
}

}  // namespace

Value Header::read_value(const std::string& key) const {
  const auto record = std::ranges::find(records, key, &Record::key);
  return record == records.end() ? metadata[key] : read_gguf_value(*source, *record);
}

std::string read_start(const Source& source) {
  std::string start(std::min<int64_t>(source.size(), 64), '\0');
  source.read(0, std::ssize(start), start.data());
  return start;
}

std::optional<Format> format_of(std::string_view start) {
  if (start.starts_with("GGUF")) return Format::kGguf;
  // Text cannot pass for safetensors, whose 64-bit length ends in zero bytes.
  if (start.size() > 8 && start[7] == '\0' && start[8] == '{') return Format::kSafetensors;
  return std::nullopt;
}

Header read_header(const std::shared_ptr<const Source>& source) {
  const std::optional<Format> format = format_of(read_start(*source));
  if (!format) throw Error(code::kInvalidFile, source->label(), " is not a GGUF or safetensors file");
  return format == Format::kGguf ? read_gguf_header(source) : read_safetensors_header(source);
}

std::vector<Tensor> with_recorded_shapes(std::vector<Tensor> tensors, const Value& metadata) {
  constexpr std::string_view kPrefix = "comfy.gguf.orig_shape.";
  std::map<std::string_view, const Value::Array*> shapes;
  for (const auto& [key, value] : metadata.members()) {
    const auto* sizes = value.as<Value::Array>();
    if (sizes != nullptr && key.starts_with(kPrefix)) shapes[std::string_view(key).substr(kPrefix.size())] = sizes;
  }
  for (Tensor& tensor : tensors) {
    if (const auto sizes = shapes.find(tensor.name()); sizes != shapes.end()) tensor = reshaped(tensor, *sizes->second);
  }
  return tensors;
}

}  // namespace lorabake
