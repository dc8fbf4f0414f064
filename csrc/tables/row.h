// The tables of model families and trainers. lorabake_tables/ is their source, and says what each field means.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/names.h"
#include "formats/value.h"

namespace lorabake {

// A row of a table, or any value inside one. It is parsed at its first use, and then stays.
class Row {
 public:
  // Asking for a row or a field that does not exist is a fault of the program.
  Row(std::string_view section, std::string_view name);
  static std::optional<Row> find(std::string_view section, std::string_view name);

  // A record's field, or a mapping's entry.
  Row operator[](std::string_view field) const;
  std::vector<std::pair<std::string, Row>> entries() const;
  std::vector<Row> items() const;

  // As in Python.
  explicit operator bool() const { return value_->is_truthy(); }
  // Empty, or 0, for a value of another kind.
  const std::string& text() const;
  double number() const { return value_->number().value_or(0); }
  int64_t integer() const { return static_cast<int64_t>(number()); }
  std::vector<int64_t> integers() const;
  // One name, or several.
  Names names() const;
  bool lists(std::string_view name) const { return is_among(name, names()); }

 private:
  explicit Row(const Value& value);

  const Value* value_;
};

}  // namespace lorabake
