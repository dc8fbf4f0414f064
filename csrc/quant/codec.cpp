#include "quant/codec.h"

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace lorabake {
namespace {

template <class Number>
void convert(const uint8_t* data, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Number number{};
    std::memcpy(&number, data + i * sizeof(Number), sizeof(Number));
    values[i] = static_cast<float>(number);
  }
}

bool decode_numbers(std::string_view name, const uint8_t* data, float* values, int64_t count) {
  using Converter = void (*)(const uint8_t*, float*, int64_t);
  static constexpr std::pair<std::string_view, Converter> kConverters[] = {
      {"F64", convert<double>}, {"I64", convert<int64_t>},  {"I32", convert<int32_t>},  {"I16", convert<int16_t>},
      {"I8", convert<int8_t>},  {"U64", convert<uint64_t>}, {"U32", convert<uint32_t>}, {"U16", convert<uint16_t>},
      {"U8", convert<uint8_t>}, {"BOOL", convert<uint8_t>}};
  for (const auto& [candidate, converter] : kConverters) {
    if (candidate != name) continue;
    converter(data, values, count);
    return true;
  }
  return false;
}

}  // namespace

const Codec* find_codec(const Type& type) {
  const Kernels& table = kernels();
  for (int i = 0; i < table.codec_count; ++i) {
    if (std::string_view(type.name) == table.codecs[i].type) return &table.codecs[i];
  }
  return nullptr;
}

void decode(const Type& type, const uint8_t* data, float* values, int64_t count) {
  if (count == 0) return;
  if (const Codec* codec = find_codec(type); codec != nullptr && !type.is_blocked()) {
    codec->decode(data, 0, values, 1, count);
  } else if (type.is_blocked() && type.decodable) {
    ggml_get_type_traits(static_cast<ggml_type>(type.ggml_id))->to_float(data, values, count);
  } else if (!decode_numbers(type.name, data, values, count)) {
    throw Error(code::kUnsupported, "values of type ", type.name, " cannot be read");
  }
}

bool quantize(const Type& type, const float* values, uint8_t* data, int64_t rows, int64_t columns,
              const float* importance) {
  if (!type.encodable || type.ggml_id < 0) throw Error(code::kUnsupported, "ggml cannot write ", type.name);
  if (columns % type.block_weights != 0) {
    throw Error(code::kUnsupported, type.name, " needs rows of a multiple of ", type.block_weights, " weights, not ",
                columns);
  }
  if (type.needs_importance && importance == nullptr) {
    throw Error(code::kInvalidArgument, type.name, " cannot be written without an importance matrix");
  }
  const int64_t count = rows * columns;
  if (count == 0) return true;
  if (const Codec* codec = find_codec(type); codec != nullptr && codec->quantize != nullptr && importance == nullptr) {
    return codec->quantize(values, data, count);
  }

  // No f16 scale reaches 1e9, and the codebook searches abort when their sums of squares overflow. NVFP4's fp8 scale
  // would stop at 448 without a word.
  const float block_limit = type.name == "NVFP4" ? 448.0F * 6 : 1e9F;
  const float limit = type.is_blocked() ? block_limit : std::numeric_limits<float>::max();
  const auto fits = [limit](float value) { return std::abs(value) <= limit; };
  if (!std::all_of(values, values + count, fits)) return false;

  ggml_quantize_chunk(static_cast<ggml_type>(type.ggml_id), values, data, 0, rows, columns, importance);
  std::vector<float> stored(count);
  decode(type, data, stored.data(), count);
  return std::ranges::all_of(stored, fits);
}

void read_values(const Tensor& tensor, Range elements, float* out) {
  const Type& type = tensor.type();
  if (type.name == "F32") {
    tensor.read_bytes(elements, reinterpret_cast<uint8_t*>(out));
    return;
  }
  const Range blocks = elements.aligned(type.block_weights);
  std::vector<uint8_t> data(type.bytes(blocks.size()));
  tensor.read_bytes(blocks, data.data());
  if (blocks.size() == elements.size()) {
    decode(type, data.data(), out, elements.size());
    return;
  }
  std::vector<float> whole(blocks.size());
  decode(type, data.data(), whole.data(), blocks.size());
  std::copy_n(whole.begin() + (elements.begin - blocks.begin), elements.size(), out);
}

std::vector<float> read_values(const Tensor& tensor) {
  std::vector<float> values(tensor.elements());
  read_values(tensor, {0, tensor.elements()}, values.data());
  return values;
}

}  // namespace lorabake
