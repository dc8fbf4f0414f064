#include "output/metadata.h"

#include <cstring>

#include "base/error.h"
#include "base/range.h"
#include "formats/json.h"

namespace lorabake::output {
namespace {

bool is_stale(std::string_view key) { return std::ranges::find(kStaleKeys, key) != kStaleKeys.end(); }

// GGUF: magic, u32 version, u64 tensors, u64 keys, the keys' records, the tensors' records, padding.
void drop_from_gguf(const Header& header, std::string& bytes) {
  constexpr size_t kKeyCountOffset = 16;
  if (std::ranges::none_of(header.records, is_stale, &Record::key)) return;
  // A tensor's record is its name behind a u64 length, a u32 count of u64 sizes, a u32 type and a u64 offset.
  size_t end = header.records.back().offset + header.records.back().size;
  for (const Tensor& tensor : header.tensors) end += 8 + tensor.name().size() + 4 + 8 * tensor.shape().size() + 4 + 8;
  bytes.resize(end);
  uint64_t count = header.records.size();
  for (auto record = header.records.rbegin(); record != header.records.rend(); ++record) {
    if (!is_stale(record->key)) continue;
    bytes.erase(record->offset, record->size);
    --count;
  }
  std::memcpy(bytes.data() + kKeyCountOffset, &count, sizeof(count));
  bytes.resize(divide_up(std::ssize(bytes), header.alignment) * header.alignment);
}

// safetensors: u64 N, then N bytes of JSON. Spaces at its end keep N as it is.
void drop_from_safetensors(const Header& header, std::string& bytes) {
  if (std::ranges::all_of(kStaleKeys, [&](std::string_view key) { return header.metadata[key].is_null(); })) return;
  const std::string document = bytes.substr(sizeof(uint64_t));
  JsonReader json(document, header.source->label());
  json.read([&](const std::string& name) {
    if (name != "__metadata__") {
      json.skip();
      return true;
    }
    const size_t start = json.position();
    size_t previous_end = start;
    std::string kept;
    json.read([&](const std::string& key) {
      const size_t first = document.find('"', previous_end);
      json.skip();
      previous_end = json.position();
      if (!is_stale(key)) kept += text(kept.empty() ? "" : ",", document.substr(first, previous_end - first));
      return true;
    });
    bytes.replace(sizeof(uint64_t) + start, json.position() - start, text("{", kept, "}"));
    return true;
  });
  bytes.resize(header.data_offset, ' ');
}

}  // namespace

std::string header_without_stale_keys(const Header& header) {
  std::string bytes(std::min(header.data_offset, header.source->size()), '\0');
  header.source->read(0, std::ssize(bytes), bytes.data());
  (header.format == Format::kGguf ? drop_from_gguf : drop_from_safetensors)(header, bytes);
  return bytes;
}

}  // namespace lorabake::output
