// Head counts and sizes, asked for by their GGUF key, from a GGUF's metadata or from a config.
#pragma once

#include <stdexcept>

#include "base/names.h"
#include "formats/value.h"

namespace lorabake::families {

// The model does not give a size that an order needs, or gives one that does not fit. It becomes a refusal.
struct SizeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A size's key below the architecture's name.
namespace size_key {
inline constexpr const char* kHeads = "attention.head_count";
inline constexpr const char* kKeyHeads = "attention.head_count_kv";
inline constexpr const char* kHeadSize = "attention.key_length";
inline constexpr const char* kWidth = "embedding_length";
inline constexpr const char* kStateGroups = "ssm.group_count";
inline constexpr const char* kStateHeads = "ssm.time_step_rank";
inline constexpr const char* kStateSize = "ssm.state_size";
inline constexpr const char* kRotated = "rope.dimension_count";
}  // namespace size_key

class Sizes {
 public:
  // `scope` is what the GGUF's keys start with; empty for a config.
  explicit Sizes(const Value& values, const std::string& scope = "");

  // 0 if the model gives none. Throws if it is not one positive whole number.
  int64_t find(std::string_view key) const;
  // Throws for both.
  int64_t operator[](std::string_view key) const;
  int64_t key_heads() const;
  // Those that `find` gives, by key.
  Value::Object known() const;

 private:
  struct Size {
    std::string_view key;
    std::string spelling;
    int64_t value;  // -1 if it is malformed
  };

  std::vector<Size> sizes_;
};

// length / count. Throws unless that is a positive whole number.
int64_t divide(int64_t length, int64_t count);

}  // namespace lorabake::families
