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
  bool is_object() const { return as<Object>() != nullptr; }
  // As in Python: false for null, false, zero and whatever is empty.
  bool is_truthy() const;
  std::optional<double> number() const;
  // Empty if this is no string, or no array.
  const std::string& text() const;
  const Array& items() const;
  // An object's members; none if this is no object.
  const Object& members() const;
  bool contains(std::string_view key) const;
  // An object's member; null if there is none, or this is no object.
  const Value& operator[](std::string_view key) const;
  bool operator==(const Value& other) const;
};

struct Member {
  std::string key;
  Value value;

  bool operator==(const Member& other) const { return key == other.key && value == other.value; }
};

inline bool Value::operator==(const Value& other) const { return content == other.content; }

inline bool Value::is_truthy() const {
  if (const auto* truth = as<bool>()) return *truth;
  if (const auto* string = as<std::string>()) return !string->empty();
  return !items().empty() || !members().empty() || number().value_or(0) != 0;
}

inline std::optional<double> Value::number() const {
  if (const auto* integer = as<int64_t>()) return static_cast<double>(*integer);
  if (const auto* real = as<double>()) return *real;
  return std::nullopt;
}

inline const std::string& Value::text() const {
  static const std::string none;
  return as<std::string>() != nullptr ? *as<std::string>() : none;
}

inline const Value::Array& Value::items() const {
  static const Array none;
  return as<Array>() != nullptr ? *as<Array>() : none;
}

inline const Value::Object& Value::members() const {
  static const Object none;
  return as<Object>() != nullptr ? *as<Object>() : none;
}

inline bool Value::contains(std::string_view key) const {
  return std::ranges::find(members(), key, &Member::key) != members().end();
}

inline const Value& Value::operator[](std::string_view key) const {
  static const Value null;
  const auto found = std::ranges::find(members(), key, &Member::key);
  return found == members().end() ? null : found->value;
}

}  // namespace lorabake
