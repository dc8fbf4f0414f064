// A config's fields, each checked as it is read.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/names.h"
#include "formats/value.h"

namespace lorabake::trainers {

// Nothing unless it is an integer from 0 to 2^31 - 1.
std::optional<int64_t> as_index(const Value& value);

// Typed access to a JSON object, to which it refers. A wrong value throws `invalid_config`, and so does a missing one
// that has no default.
class Fields {
 public:
  // `label` is how messages name the config.
  Fields(std::string label, const Value& values);

  const std::string& label() const { return label_; }
  const Value::Object& all() const { return values_->members(); }
  bool has(std::string_view name) const { return index_.contains(name); }
  // Null if it is missing.
  const Value& operator[](std::string_view name) const;

  double number(std::string_view name, std::optional<double> missing = {}) const;
  int64_t count(std::string_view name, std::optional<int64_t> missing = {}) const;
  // These are false, or empty, where the field is missing or null.
  bool is_on(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  Names names(std::string_view name) const;
  const Fields& section(const std::string& name) const;

  Error invalid(std::string_view name, std::string_view expected) const;
  // For a config that contradicts its weights. `finding` follows the config's name.
  Error disagreement(const std::string& finding) const;

 private:
  std::string label_;
  const Value* values_;
  std::map<std::string_view, const Value*> index_;
  mutable std::map<std::string, std::shared_ptr<const Fields>> sections_;
};

}  // namespace lorabake::trainers
