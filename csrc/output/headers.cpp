#include "output/headers.h"

#include <numeric>
#include <utility>

#include "base/names.h"
#include "formats/json_text.h"

namespace lorabake::output {
namespace {

// A hash of the base's tensors, by which model managers would take the output for the base.
constexpr const char* kStaleKey = "modelspec.hash_sha256";
constexpr const char* kSplitTensors = "split.tensors.count";
constexpr std::array kSplitKeys = {"split.no", "split.count", kSplitTensors};

template <class Number>
std::string raw(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string sized(const std::string& content) { return raw<uint64_t>(content.size()) + content; }
int64_t padded(int64_t size, int64_t alignment) { return divide_up(size, alignment) * alignment; }
int64_t byte_count(const Entry& entry) { return entry.type->bytes(element_count(entry.shape)); }

// The offsets come counted from the start of the data.
FileLayout behind_header(std::string header, int64_t data, std::vector<int64_t> offsets, int64_t end) {
  for (int64_t& offset : offsets) offset += data;
  return {std::move(header), std::move(offsets), data + end};
}

// A u64 length, JSON padded to 8 bytes, then the data with no gaps. Wider types come first, so that all are aligned.
FileLayout safetensors_layout(const std::vector<Entry>& entries, const Header* original, const Edits& edits) {
  Edits all;
  // transformers accepts a file with no metadata, and one whose metadata names the framework.
  if (original != nullptr && (original->format == Format::kGguf || original->metadata.members().empty()))
    all.set("format", {"pt"});
  for (const Member& entry : original != nullptr ? original->metadata.members() : Value::Object()) {
    if (entry.value.as<std::string>() != nullptr) all.set(entry.key, {entry.value.text()});
  }
  all.set_all(edits);
  Value::Object metadata;
  for (const auto& [key, edit] : all) {
    if (edit.text) metadata.push_back({key, {*edit.text}});
  }
  std::string json = "{\"__metadata__\":" + to_json({std::move(metadata)});
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return entries[index].type->block_bytes; });
  std::vector<int64_t> offsets(entries.size());
  int64_t end = 0;
  for (const size_t index : order) {
    const Entry& entry = entries[index];
    offsets[index] = std::exchange(end, end + byte_count(entry));
    json += cat(",", to_json({entry.name}), R"(:{"dtype":")", entry.type->name, R"(","shape":)",
                replaced(shape_text(entry.shape), " ", ""), R"(,"data_offsets":[)", std::to_string(offsets[index]), ",",
                std::to_string(end), "]}");
  }
  json += '}';
  json.resize(padded(std::ssize(json), 8), ' ');
  return behind_header(sized(json), 8 + std::ssize(json), std::move(offsets), end);
}

// By key. One that is dropped is empty.
ByName<std::string> gguf_records(const FilePart& part, const Edits& edits) {
  constexpr uint32_t kI32 = 5;
  constexpr uint32_t kString = 8;
  ByName<std::string> records;
  const auto set = [&](const std::string& key, const Edit& edit) {
    const std::string value = edit.text ? raw(kString) + sized(*edit.text) : edit.gguf_value;
    records.set(key, value.empty() ? "" : sized(key) + value);
  };
  if (const Header* original = part.original; original != nullptr && original->format == Format::kGguf) {
    for (const Record& record : original->records) {
      std::string& bytes = records.add(record.key, std::string(record.size, '\0'));
      original->source->read(record.offset, record.size, bytes.data());
    }
  } else if (original != nullptr) {
    for (const auto& [key, value] : original->metadata.members()) {
      // GGUF readers insist that these are numbers.
      if (is_among(key, {"", "general.alignment", "general.file_type", "general.quantization_version"}) ||
          is_among(key, kSplitKeys))
        continue;
      if (value.as<std::string>() != nullptr) set(key, {value.text()});
    }
  }
  for (const auto& [key, edit] : part.has_the_metadata ? edits : Edits()) set(key, edit);
  for (const char* key : kSplitKeys) {
    if (part.is_joined) set(key, {});
  }
  if (part.split_tensors != 0) set(kSplitTensors, {{}, raw(kI32) + raw(static_cast<int32_t>(part.split_tensors))});
  return records;
}

// The magic, a u32 version, u64 counts of tensors and of keys, the keys' records, and the tensors'.
FileLayout gguf_layout(const std::vector<Entry>& entries, const FilePart& part, const Edits& edits) {
  constexpr uint32_t kVersion = 3;
  constexpr int64_t kDefaultAlignment = 32;
  const bool is_from_gguf = part.original != nullptr && part.original->format == Format::kGguf;
  const int64_t alignment = is_from_gguf ? part.original->alignment : kDefaultAlignment;
  const ByName<std::string> records = gguf_records(part, edits);
  const uint64_t keys = std::ranges::count_if(records, [](const auto& record) { return !record.second.empty(); });
  std::string header = "GGUF" + raw(kVersion) + raw<uint64_t>(entries.size()) + raw(keys);
  for (const auto& [key, record] : records) header += record;
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (const Entry& entry : entries) {
    const Shape sizes =
        entry.shape.empty() ? Shape{1} : Shape(entry.shape.rbegin(), entry.shape.rend());  // it has no scalars
    header += sized(entry.name) + raw<uint32_t>(sizes.size());
    for (const int64_t size : sizes) header += raw(size);
    header += raw<uint32_t>(entry.type->ggml_id) + raw(offsets.emplace_back(end));
    end += padded(byte_count(entry), alignment);
  }
  const int64_t data = padded(std::ssize(header), alignment);
  return behind_header(std::move(header), data, std::move(offsets), end);
}

}  // namespace

FileLayout lay_out(Format format, const std::vector<Entry>& entries, const FilePart& part, Edits edits) {
  edits.set(kStaleKey, {});
  return format == Format::kGguf ? gguf_layout(entries, part, edits)
                                 : safetensors_layout(entries, part.original, edits);
}

}  // namespace lorabake::output
