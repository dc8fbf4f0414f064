#include "tables/row.h"

#include <map>
#include <mutex>
#include <stdexcept>

#include "formats/json.h"

namespace lorabake {
namespace {

struct Written {
  const char* section;
  const char* name;
  const char* json;
};

constexpr Written kRows[] = {
#include "tables/rows.inc"
};

const Value* find_value(std::string_view section, std::string_view name) {
  const auto key = [](const Written& row) {
    return std::pair<std::string_view, std::string_view>(row.section, row.name);
  };
  const Written* row = std::ranges::lower_bound(kRows, std::pair(section, name), {}, key);
  if (row == std::end(kRows) || key(*row) != std::pair(section, name)) return nullptr;
  static std::mutex mutex;
  static std::map<const Written*, Value> parsed;
  const std::scoped_lock lock(mutex);
  const auto found = parsed.find(row);
  return &(found != parsed.end() ? found : parsed.emplace(row, parse_json(row->json, "a table")).first)->second;
}

const Value& existing(const Value* value, std::string_view name) {
  if (value == nullptr) throw std::logic_error(cat("the tables have nothing called ", name));
  return *value;
}

}  // namespace

// A value that occurs several times is written once, in the section "@", and referred to as "@NAME".
Row::Row(const Value& value) : value_(&value) {
  if (const std::string_view name = text(); name.starts_with('@')) value_ = Row("@", name.substr(1)).value_;
}

Row::Row(std::string_view section, std::string_view name) : Row(existing(find_value(section, name), name)) {}

std::optional<Row> Row::find(std::string_view section, std::string_view name) {
  const Value* value = find_value(section, name);
  return value != nullptr ? std::optional(Row(*value)) : std::nullopt;
}

// A record names its type under "", and lacks the fields that have their defaults.
Row Row::operator[](std::string_view field) const {
  if (value_->contains(field)) return Row((*value_)[field]);
  const Value& defaults = existing(find_value("defaults", Row((*value_)[""]).text()), field);
  return Row(existing(defaults.contains(field) ? &defaults[field] : nullptr, field));
}

std::vector<std::pair<std::string, Row>> Row::entries() const {
  std::vector<std::pair<std::string, Row>> result;
  for (const Member& member : value_->members()) result.emplace_back(member.key, Row(member.value));
  return result;
}

std::vector<Row> Row::items() const {
  std::vector<Row> result;
  for (const Value& item : value_->items()) result.push_back(Row(item));
  return result;
}

const std::string& Row::text() const { return value_->text(); }

std::vector<int64_t> Row::integers() const {
  std::vector<int64_t> result;
  for (const Row& item : items()) result.push_back(item.integer());
  return result;
}

Names Row::names() const {
  if (value_->as<std::string>() != nullptr) return {text()};
  Names result;
  for (const Value& item : value_->items()) result.push_back(item.text());
  return result;
}

}  // namespace lorabake
