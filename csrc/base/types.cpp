#include "base/types.h"

#include <ggml.h>

#include <algorithm>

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

}  // namespace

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

}  // namespace lorabake
