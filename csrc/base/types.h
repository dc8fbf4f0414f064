// Tensor types: ggml's, and those that only safetensors has.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lorabake {

// There is one object for each type, so they may be compared by address.
struct Type {
  std::string name;
  int ggml_id = -1;
  bool in_safetensors = false;
  int64_t block_weights = 1;
  int64_t block_bytes = 1;
  bool decodable = false;  // holds weights, as opposed to integers or a working format
  bool encodable = false;
  bool needs_importance = false;

  bool is_blocked() const { return block_weights > 1; }
  int64_t bytes(int64_t weights) const { return weights / block_weights * block_bytes; }
  double bits() const { return 8.0 * static_cast<double>(block_bytes) / static_cast<double>(block_weights); }
};

const std::vector<Type>& all_types();
const Type* find_type(std::string_view name);
const Type* find_ggml_type(int64_t id);
const Type& type_named(std::string_view name);

}  // namespace lorabake
