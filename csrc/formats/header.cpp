#include "formats/header.h"

#include <bit>

#include "base/error.h"

namespace lorabake {
namespace {

static_assert(std::endian::native == std::endian::little, "both formats are read as the host's own byte order");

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

}  // namespace lorabake
