#include "base/types.h"

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace lorabake {
namespace {

std::string upper_case(std::string name) {
  for (char& letter : name) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return name;
}

std::vector<Type> make_types() {
  std::vector<Type> types;
  for (int id = 0; id < GGML_TYPE_COUNT; ++id) {
    const auto ggml = static_cast<ggml_type>(id);
    const ggml_type_traits& traits = *ggml_get_type_traits(ggml);
    if (traits.blck_size == 0) continue;  // retired
    const bool holds_weights = ggml == GGML_TYPE_F32 || traits.to_float != nullptr;
    types.push_back({.name = upper_case(traits.type_name),
                     .ggml_id = id,
                     .in_safetensors = traits.blck_size == 1,
                     .block_weights = traits.blck_size,
                     .block_bytes = static_cast<int64_t>(traits.type_size),
                     .decodable = holds_weights || ggml == GGML_TYPE_F64,
                     .encodable = holds_weights,
                     .needs_importance = ggml_quantize_requires_imatrix(ggml)});
  }
  const auto add = [&](const char* name, int64_t weights, int64_t bytes, bool holds_weights = false) {
    if (std::ranges::any_of(types, [&](const Type& type) { return type.name == name; })) return;
    types.push_back({name, -1, true, weights, bytes, holds_weights, holds_weights, false});
  };
  for (const char* name : {"F8_E4M3", "F8_E5M2"}) add(name, 1, 1, true);
  for (const char* name : {"BOOL", "U8", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}) add(name, 1, 1);
  for (const char* name : {"F6_E2M3", "F6_E3M2"}) add(name, 4, 3);
  add("F4", 2, 1);
  add("U16", 1, 2);
  add("U32", 1, 4);
  add("U64", 1, 8);
  add("C64", 1, 8);
  return types;
}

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

const Codec* Type::codec() const { return find_codec(name.c_str()); }

const std::vector<Type>& all_types() {
  static const std::vector<Type> types = make_types();
  return types;
}

const Type* find_type(std::string_view name) {
  const auto found = std::ranges::find(all_types(), name, &Type::name);
  return found == all_types().end() ? nullptr : &*found;
}

const Type* find_ggml_type(int64_t id) {
  const auto found = std::ranges::find(all_types(), id, &Type::ggml_id);
  return id < 0 || found == all_types().end() ? nullptr : &*found;
}

const Type& type_named(std::string_view name) {
  if (const Type* type = find_type(name)) return *type;
  throw Error(code::kInvalidArgument, "there is no tensor type named ", name);
}

void decode(const Type& type, const uint8_t* data, float* values, int64_t count) {
  if (count == 0) return;
  if (const Codec* codec = type.codec(); codec != nullptr && !type.is_blocked()) {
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

}  // namespace lorabake
