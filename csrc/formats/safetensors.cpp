// safetensors: u64 N, N bytes of JSON, the data. Each member but "__metadata__" is a tensor:
//   "name": {"dtype": "F16", "shape": [rows, columns], "data_offsets": [begin, end]}
// The tensors fill the data exactly, with no gap, overlap or trailing byte.

#include "base/limits.h"
#include "formats/header.h"
#include "formats/json.h"

namespace lorabake {
namespace {

template <class... Parts>
Error invalid(const Source& source, const Parts&... why) {
  return Error(code::kInvalidFile, source.label(), " is not a valid safetensors file: ", why...);
}

std::optional<Shape> sizes(const Value& value) {
  const auto* items = value.as<Value::Array>();
  if (items == nullptr) return std::nullopt;
  Shape result;
  for (const Value& item : *items) {
    const auto* size = item.as<int64_t>();
    if (size == nullptr || *size < 0 || *size > int64_t{1} << 62) return std::nullopt;
    result.push_back(*size);
  }
  return result;
}

Tensor read_tensor(const Header& header, const std::string& name, const Value& entry) {
  const Source& source = *header.source;
  limit::kName.check(std::ssize(name), "a tensor's name in ", source.label());
  const auto* type_name = entry["dtype"].as<std::string>();
  const std::optional<Shape> shape = sizes(entry["shape"]);
  const std::optional<Shape> offsets = sizes(entry["data_offsets"]);
  if (type_name == nullptr || !shape || !offsets || offsets->size() != 2) {
    throw invalid(source, "tensor ", name, " lacks a proper dtype, shape or data_offsets");
  }
  const Type* type = find_type(*type_name);
  if (type == nullptr || !type->in_safetensors)
    throw invalid(source, "tensor ", name, " has the unknown type ", type_name->substr(0, limit::kName.most));

  Tensor tensor(name, *type, *shape, header.source, header.data_offset + offsets->front());
  if (offsets->back() - offsets->front() != tensor.bytes()) {
    throw invalid(source, "tensor ", name, " is given ", offsets->back() - offsets->front(), " bytes, but ", type->name,
                  " ", shape_text(*shape), " takes ", tensor.bytes());
  }
  return tensor;
}

Value checked_metadata(const Source& source, Value declared) {
  if (declared.is_null()) return {Value::Object()};
  const auto* members = declared.as<Value::Object>();
  const auto is_string = [](const Member& member) { return member.value.as<std::string>() != nullptr; };
  if (members == nullptr || !std::ranges::all_of(*members, is_string)) {
    throw invalid(source, "its __metadata__ holds something other than strings");
  }
  limit::kMetadataEntries.check(std::ssize(*members), source.label());
  return declared;
}

void read_entries(Header& header) {
  const Source& source = *header.source;
  std::string document(header.data_offset - sizeof(uint64_t), '\0');
  source.read(sizeof(uint64_t), std::ssize(document), document.data());
  JsonReader json(document, "the header of " + source.label());
  Value metadata;
  const Value keys = json.read([&](const std::string& name) {
    if (name == "__metadata__") {
      metadata = json.read();
    } else {
      limit::kTensors.check(std::ssize(header.tensors) + 1, source.label());
      header.tensors.push_back(read_tensor(header, name, json.read()));
    }
    return true;
  });
  json.finish();
  if (keys.as<Value::Object>() == nullptr) throw invalid(source, "its header is no JSON object");
  header.metadata = checked_metadata(source, std::move(metadata));
}

void check_coverage(const Header& header) {
  int64_t end = header.data_offset;
  for (const Tensor& tensor : header.tensors) {
    if (tensor.offset() != end) throw invalid(*header.source, "there is a gap or an overlap before ", tensor.name());
    end += tensor.bytes();
  }
  if (end != header.source->size()) {
    throw invalid(*header.source, header.source->size() - end, " bytes follow its last tensor");
  }
}

}  // namespace

Header read_safetensors_header(const std::shared_ptr<const Source>& source) {
  uint64_t length = 0;
  source->read(0, sizeof(length), &length);
  limit::kSafetensorsHeader.check(std::min<uint64_t>(length, INT64_MAX), "the header of ", source->label());
  Header header;
  header.format = Format::kSafetensors;
  header.source = source;
  header.data_offset = static_cast<int64_t>(sizeof(length) + length);
  if (header.data_offset > source->size()) {
    throw Error(code::kTruncated, source->label(), " is cut short: it has ", source->size(),
                " bytes, but its header alone takes ", header.data_offset, "; if it was downloaded, download it again");
  }

  read_entries(header);
  std::ranges::stable_sort(header.tensors, {},
                           [](const Tensor& tensor) { return std::pair(tensor.offset(), tensor.bytes()); });
  check_coverage(header);
  return header;
}

}  // namespace lorabake
