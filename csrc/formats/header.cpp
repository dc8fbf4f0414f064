#include "formats/header.h"

#include <bit>

#include "base/error.h"

namespace lorabake {
namespace {

static_assert(std::endian::native == std::endian::little, "both formats are read as the host's own byte order");

// What people most often have in place of the file that they meant.
std::string_view diagnose(std::string_view start) {
  if (start.empty()) return "it is empty; download it again";
  if (start.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer; fetch the file with `git lfs pull`";
  if (start.starts_with("PK\x03\x04"))
    return "it is a zip archive, such as a PyTorch checkpoint; convert it to safetensors";
  const size_t first = start.find_first_not_of(" \t\r\n");
  if (first != std::string_view::npos && start[first] == '<') return "it is a web page; download the file itself";
  return "it starts like neither";
}

}  // namespace

Value Header::read_value(const std::string& key) const {
  const auto record = std::ranges::find(records, key, &Record::key);
  return record == records.end() ? metadata[key] : read_gguf_value(*source, *record);
}

Header read_header(const std::shared_ptr<const Source>& source) {
  std::string start(std::min<int64_t>(source->size(), 64), '\0');
  source->read(0, std::ssize(start), start.data());
  if (start.starts_with("GGUF")) return read_gguf_header(source);
  // Text cannot pass for safetensors, whose 64-bit length ends in zero bytes.
  if (start.size() > 8 && start[7] == '\0' && start[8] == '{') return read_safetensors_header(source);
  throw Error(code::kInvalidFile, source->label(), " is not a GGUF or safetensors file: ", diagnose(start));
}

}  // namespace lorabake
