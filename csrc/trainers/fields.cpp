#include "trainers/fields.h"

#include <cmath>
#include <limits>

#include "base/limits.h"
#include "base/phrases.h"
#include "formats/json_text.h"

namespace lorabake::trainers {
namespace {

constexpr int64_t kLargestCount = std::numeric_limits<int32_t>::max();

}  // namespace

std::optional<int64_t> as_index(const Value& value) {
  const auto* number = value.as<int64_t>();
  return number != nullptr && *number >= 0 && *number <= kLargestCount ? std::optional(*number) : std::nullopt;
}

Fields::Fields(std::string label, const Value& values) : label_(std::move(label)), values_(&values) {
  for (const Member& field : values.members()) index_.emplace(field.key, &field.value);
}

const Value& Fields::operator[](std::string_view name) const {
  static const Value null;
  const auto found = index_.find(name);
  return found == index_.end() ? null : *found->second;
}

double Fields::number(std::string_view name, std::optional<double> missing) const {
  const double value = (has(name) ? (*this)[name].number() : missing).value_or(NAN);
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) throw invalid(name, "a finite number");
  return value;
}

int64_t Fields::count(std::string_view name, std::optional<int64_t> missing) const {
  const double value = has(name) ? (*this)[name].number().value_or(0) : static_cast<double>(missing.value_or(0));
  if (!(value > 0 && value <= kLargestCount && value == std::floor(value))) throw invalid(name, "an integer above 0");
  return static_cast<int64_t>(value);
}

bool Fields::is_on(std::string_view name) const {
  const Value& value = (*this)[name];
  if (value.is_null() || value.as<bool>() != nullptr || value.number() == 0 || value.number() == 1)
    return value.is_truthy();
  throw invalid(name, "true or false");
}

const std::string& Fields::text(std::string_view name) const {
  const Value& value = (*this)[name];
  if (value.is_null() || (value.as<std::string>() != nullptr && std::ssize(value.text()) <= limit::kConfigText))
    return value.text();
  throw invalid(name, cat("a string of at most ", grouped(limit::kConfigText), " characters"));
}

Names Fields::names(std::string_view name) const {
  const Value& value = (*this)[name];
  const Value::Array& items = value.items();
  const auto is_name = [](const Value& item) { return item.as<std::string>() != nullptr; };
  if ((items.empty() && value.is_truthy()) || std::ssize(items) > limit::kConfigNames ||
      !std::ranges::all_of(items, is_name)) {
    throw invalid(name, "a list of names, at most " + grouped(limit::kConfigNames));
  }
  Names result;
  for (const Value& item : items) result.push_back(item.text());
  return result;
}

const Fields& Fields::section(const std::string& name) const {
  const Value& value = (*this)[name];
  if (value.is_truthy() && !value.is_object()) throw invalid(name, "an object");
  std::shared_ptr<const Fields>& known = sections_[name];
  if (!known) known = std::make_shared<Fields>(cat(label_, ", in ", name), value);
  return *known;
}

Error Fields::invalid(std::string_view name, std::string_view expected) const {
  return Error(code::kInvalidConfig, cat(label_, ": ", quoted_name(name), " must be ", expected, ", but is ",
                                         has(name) ? quoted((*this)[name]) : "missing", "."));
}

Error Fields::disagreement(const std::string& finding) const {
  return Error(code::kInvalidConfig, cat(label_, " ", finding,
                                         ", so it does not describe these weights. Put the config that was saved with "
                                         "them beside them: one that is edited to fit need not have their scale."));
}

}  // namespace lorabake::trainers
