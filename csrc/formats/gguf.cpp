// GGUF: "GGUF", u32 version, u64 tensor count, u64 key count, the keys, the tensor records, padding, the data.
//   string:        u64 length, bytes
//   key:           string, u32 value type, value; an array is u32 element type, u64 count, elements
//   tensor record: string, u32 dimension count, u64 sizes (fastest first), u32 type, u64 offset into the data
//
// ggml's own reader refuses files that people use: names over 63 bytes, and tensors of five dimensions.

#include <bit>
#include <cstring>
#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "formats/header.h"

namespace lorabake {
namespace {

enum class ValueType : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

// The least that a value of each type takes: strings and arrays have a head and then more.
constexpr int64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

constexpr int64_t kLargestAlignment = 1 << 20;

// An array or a string that is longer is passed over, and gives null.
struct Longest {
  int64_t array = 0;
  int64_t string = 0;
};

constexpr Longest kReadAtOnce = {4096, 8 << 20};
constexpr Longest kReadOnRequest = {INT64_MAX, INT64_MAX};

// A set of names. It is a tree, since the file's writer could choose a hash table's buckets.
using Names = std::set<std::string>;

class Reader {
 public:
  Reader(const Source& source, int64_t position) : source_(source), position_(position) {}

  int64_t position() const { return position_; }

  template <class... Parts>
  Error invalid(const Parts&... why) const {
    return Error(code::kInvalidFile, source_.label(), " is not a valid GGUF file: ", why...);
  }

  template <class Number>
  Number number() {
    require(1, sizeof(Number));
    if (!window_.contains(Range{position_, position_ + int64_t{sizeof(Number)}})) refill();
    Number result{};
    std::memcpy(&result, buffer_.data() + (position_ - window_.begin), sizeof(Number));
    position_ += sizeof(Number);
    return result;
  }

  // A count is believed only once the file is seen to have room for that many items.
  int64_t count(int64_t item_bytes) {
    const auto claimed = number<uint64_t>();
    require(claimed, item_bytes);
    return static_cast<int64_t>(claimed);
  }

  std::string bytes(int64_t size) {
    std::string result(size, '\0');
    if (window_.contains(Range{position_, position_ + std::ssize(result)})) {
      std::memcpy(result.data(), buffer_.data() + (position_ - window_.begin), result.size());
    } else {
      source_.read(position_, std::ssize(result), result.data());
    }
    position_ += std::ssize(result);
    return result;
  }

  std::string name(Names& seen) {
    const int64_t size = count(1);
    limit::kName.check(size, "the name at byte ", position_, " of ", source_.label());
    count_text(size);
    std::string result = bytes(size);
    if (!is_utf8(result)) throw invalid("the name before byte ", position_, " is not text");
    if (!seen.insert(result).second) throw invalid(result, " occurs twice");
    return result;
  }

  ValueType value_type() {
    const auto id = number<uint32_t>();
    if (id >= std::size(kValueBytes)) throw invalid("unknown value type ", id, " before byte ", position_);
    return static_cast<ValueType>(id);
  }

  Value value(ValueType type, Longest longest, int depth = 0) {
    limit::kGgufValues.check(++values_, "the metadata of ", source_.label());
    switch (type) {
      case ValueType::kU8:
        return {int64_t{number<uint8_t>()}};
      case ValueType::kI8:
        return {int64_t{number<int8_t>()}};
      case ValueType::kU16:
        return {int64_t{number<uint16_t>()}};
      case ValueType::kI16:
        return {int64_t{number<int16_t>()}};
      case ValueType::kU32:
        return {int64_t{number<uint32_t>()}};
      case ValueType::kI32:
        return {int64_t{number<int32_t>()}};
      case ValueType::kU64:
      case ValueType::kI64:
        return {number<int64_t>()};
      case ValueType::kF32:
        return {double{number<float>()}};
      case ValueType::kF64:
        return {number<double>()};
      case ValueType::kBool:
        return {number<uint8_t>() != 0};
      case ValueType::kString:
        return string(longest);
      case ValueType::kArray:
        break;
    }
    return array(longest, depth);
  }

 private:
  void count_text(int64_t size) {
    text_bytes_ += size;
    limit::kGgufText.check(text_bytes_, "the header of ", source_.label());
  }

  Value string(Longest longest) {
    const int64_t size = count(1);
    if (size > longest.string) {
      skip(size);
      return {};
    }
    count_text(size);
    return {bytes(size)};
  }

  Value array(Longest longest, int depth) {
    limit::kGgufNesting.check(depth + 1, "the metadata of ", source_.label());
    const ValueType type = value_type();
    const int64_t item_bytes = kValueBytes[static_cast<size_t>(type)];
    const int64_t length = count(item_bytes);
    if (length <= longest.array) {
      Value::Array items;
      for (int64_t i = 0; i < length; ++i)
        items.push_back(value(type, {longest.array / length, longest.string}, depth + 1));
      return {std::move(items)};
    }
    if (type == ValueType::kArray) {
      for (int64_t i = 0; i < length; ++i) array({}, depth + 1);
    } else if (type == ValueType::kString) {
      for (int64_t i = 0; i < length; ++i) skip(count(1));
    } else {
      skip(length * item_bytes);
    }
    return {};
  }

  void skip(int64_t size) { position_ += size; }

  void require(uint64_t items, uint64_t item_bytes) const {
    if (items > static_cast<uint64_t>(source_.size() - position_) / item_bytes) {
      throw Error(code::kTruncated, source_.label(), " is cut short or damaged: its header runs past its ",
                  source_.size(), " bytes; if it was downloaded, download it again");
    }
    limit::kGgufHeader.check(position_ + items * item_bytes, "the header of ", source_.label());
  }

  void refill() {
    window_ = {position_, std::min(position_ + std::ssize(buffer_), source_.size())};
    source_.read(window_.begin, window_.size(), buffer_.data());
  }

  const Source& source_;
  int64_t position_;
  std::vector<uint8_t> buffer_ = std::vector<uint8_t>(1 << 16);
  Range window_;
  int64_t values_ = 0;
  int64_t text_bytes_ = 0;
};

struct TensorRecord {
  std::string name;
  Shape shape;
  const Type* type = nullptr;
  uint64_t offset = 0;
};

void check_version(Reader& reader, const std::string& label) {
  const auto version = reader.number<uint32_t>();
  if (version == 2 || version == 3) return;
  if (version != 0 && (version & 0xFFFFU) == 0) {
    throw Error(code::kUnsupported, label, " is a big-endian GGUF; convert it with gguf-convert-endian");
  }
  throw Error(code::kUnsupported, label, " is GGUF version ", version, "; versions 2 and 3 can be read");
}

void read_metadata(Reader& reader, int64_t count, Header& header) {
  Names seen;
  Value::Object members;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t offset = reader.position();
    std::string key = reader.name(seen);
    Value value = reader.value(reader.value_type(), kReadAtOnce);
    if (!value.is_null()) members.push_back({key, std::move(value)});
    header.records.push_back({std::move(key), offset, reader.position() - offset});
  }
  header.metadata = {std::move(members)};
}

int64_t read_alignment(const Reader& reader, const Value& declared) {
  if (declared.is_null()) return 32;
  const auto* alignment = declared.as<int64_t>();
  if (alignment == nullptr || *alignment > kLargestAlignment || *alignment < 1 ||
      !std::has_single_bit(static_cast<uint64_t>(*alignment))) {
    throw reader.invalid("general.alignment is not a power of two up to ", kLargestAlignment);
  }
  return *alignment;
}

TensorRecord read_tensor_record(Reader& reader, Names& seen, const std::string& label) {
  TensorRecord record;
  record.name = reader.name(seen);
  const auto dimensions = reader.number<uint32_t>();
  limit::kDimensions.check(dimensions, label, ": tensor ", record.name);
  record.shape.resize(dimensions);
  for (size_t axis = dimensions; axis-- > 0;) record.shape[axis] = reader.number<int64_t>();
  const auto type_id = reader.number<uint32_t>();
  record.type = find_ggml_type(type_id);
  if (record.type == nullptr) {
    throw Error(code::kUnsupported, label, ": tensor ", record.name, " has type ", type_id,
                ", which this version of ggml does not know; use a file in a standard quantization");
  }
  if ((record.shape.empty() ? 1 : record.shape.back()) % record.type->block_weights != 0) {
    throw reader.invalid("the rows of ", record.name, " ", shape_text(record.shape), " are no whole ",
                         record.type->name, " blocks");
  }
  record.offset = reader.number<uint64_t>();
  return record;
}

std::vector<TensorRecord> read_tensor_records(Reader& reader, int64_t count, const std::string& label) {
  Names seen;
  std::vector<TensorRecord> records(count);
  for (TensorRecord& record : records) record = read_tensor_record(reader, seen, label);
  return records;
}

void place_tensors(const Reader& reader, std::vector<TensorRecord> records, Header& header) {
  std::ranges::stable_sort(records, {}, &TensorRecord::offset);
  header.tensors.reserve(records.size());
  int64_t end = 0;
  for (TensorRecord& record : records) {
    if (record.offset >> 62U != 0 || record.offset % header.alignment != 0) {
      throw reader.invalid("tensor ", record.name, " has the impossible offset ", record.offset);
    }
    const Tensor& tensor = header.tensors.emplace_back(std::move(record.name), *record.type, std::move(record.shape),
                                                       header.source, header.data_offset + record.offset);
    if (tensor.bytes() == 0) continue;
    if (tensor.offset() < end) throw reader.invalid("tensor ", tensor.name(), " overlaps the one before it");
    end = tensor.offset() + tensor.bytes();
  }
}

}  // namespace

Header read_gguf_header(const std::shared_ptr<const Source>& source) {
  Reader reader(*source, 4);
  check_version(reader, source->label());
  const int64_t tensor_count = reader.count(24);
  const int64_t key_count = reader.count(13);
  limit::kTensors.check(tensor_count, source->label());
  limit::kMetadataEntries.check(key_count, source->label());

  Header header;
  header.source = source;
  read_metadata(reader, key_count, header);
  header.alignment = read_alignment(reader, header.metadata["general.alignment"]);

  std::vector<TensorRecord> records = read_tensor_records(reader, tensor_count, source->label());
  header.data_offset = divide_up(reader.position(), header.alignment) * header.alignment;
  place_tensors(reader, std::move(records), header);
  return header;
}

Value read_gguf_value(const Source& source, const Record& record) {
  Reader reader(source, record.offset);
  Names seen;
  reader.name(seen);
  return reader.value(reader.value_type(), kReadOnRequest);
}

}  // namespace lorabake
