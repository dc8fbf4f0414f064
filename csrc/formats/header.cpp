#include "formats/header.h"

#include <bit>

#include "base/error.h"

namespace lorabake {
namespace {

static_assert(std::endian::native == std::endian::little, "both formats are read as the host's own byte order");

// What people most often have in place of the file that they meant.
std::string diagnose(std::string_view start) {
  if (start.empty()) return "it is empty; download it again";
  if (start.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer; fetch the file with `git lfs pull`";
  if (start.starts_with("PK\x03\x04"))
    return "it is a zip archive, such as a PyTorch checkpoint; convert it to safetensors";
  if (start.find_first_not_of('\0') == std::string_view::npos)
    return "it starts with zeros, as a download that has reserved its space and not finished does; finish or repeat it";

  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
  start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  if (start.starts_with('<')) return "it is a web page; download the file itself";
  const auto is_text = [](char letter) {
    return (letter >= ' ' && letter <= '~') || (letter >= '\t' && letter <= '\r');
  };
  if (start.empty() || !std::ranges::all_of(start, is_text)) return "it starts like neither";
  return text("it is text that starts with '", start.substr(0, start.find_first_of("\t\n\v\f\r")),
              "', perhaps a server's error message; download the file itself");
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
