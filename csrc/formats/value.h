// A value of a JSON document or of GGUF metadata.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lorabake {

struct Member;

struct Value {
  using Array = std::vector<Value>;
  using Object = std::vector<Member>;  // in the file's order

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> content;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&content);
  }

  bool is_null() const { return content.index() == 0; }
  std::optional<double> number() const;
  // An object's member; null if there is none, or this is no object.
  const Value& operator[](std::string_view key) const;
};

struct Member {
  std::string key;
  Value value;
};

inline std::optional<double> Value::number() const {
  if (const auto* integer = as<int64_t>()) return static_cast<double>(*integer);
  if (const auto* real = as<double>()) return *real;
  return std::nullopt;
}

inline const Value& Value::operator[](std::string_view key) const {
  static const Value null;
  const auto* members = as<Object>();
  if (members == nullptr) return null;
  const auto found = std::ranges::find(*members, key, &Member::key);
  return found == members->end() ? null : found->value;
}

}  // namespace lorabake
