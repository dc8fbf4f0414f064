#include "trainers/recognition.h"

#include "base/limits.h"
#include "base/pattern.h"
#include "formats/json.h"
#include "formats/json_text.h"

namespace lorabake::trainers {
namespace {

// The name may lead into an object, or into one that a header stores as JSON.
bool has_entry(const Value& entries, std::string_view name, const Pattern& form) {
  if (const Value& value = entries[name]; entries.contains(name)) {
    return !value.is_null() && form.fullmatch(as_python_text(value).substr(0, limit::kConfigText));
  }
  const size_t dot = name.find('.');
  return dot != std::string_view::npos &&
         has_entry(object_in(entries[name.substr(0, dot)]), name.substr(dot + 1), form);
}

bool has_entries(const Value& entries, const Row& wanted) {
  return std::ranges::all_of(
      wanted.entries(), [&](const auto& one) { return has_entry(entries, one.first, pattern(one.second.text())); });
}

bool shows(const Evidence& evidence, const Row& sign) {
  if (sign["file"] && !is_among(sign["file"].text(), evidence.files)) return false;
  if (sign["folder"] && sign["folder"].text() != evidence.folder) return false;
  if (std::ranges::any_of(sign["lacks"].names(),
                          [&](const std::string& name) { return evidence.config.contains(name); }))
    return false;
  if (!has_entries(evidence.config, sign["config"]) || !has_entries(evidence.header, sign["header"])) return false;
  const Pattern& key = pattern(sign["key"].text());
  return !sign["key"] ||
         std::ranges::any_of(evidence.tensors, [&](const Tensor& one) { return bool(key.fullmatch(one.name())); });
}

// A refusal's sign shows the trainer too.
std::vector<Row> all_signs(const Row& trainer) {
  std::vector<Row> signs = trainer["signs"].items();
  for (const Row& refusal : trainer["refusals"].items()) signs.push_back(refusal["sign"]);
  return signs;
}

}  // namespace

Names Trainers::listed(std::string_view field) const {
  Names names;
  for (const Row& row : rows) append(names, row[field].names());
  return distinct(names);
}

std::optional<Row> Trainers::first_with(std::string_view field) const {
  const auto found = std::ranges::find_if(rows, [field](const Row& row) { return bool(row[field]); });
  return found == rows.end() ? std::nullopt : std::optional(*found);
}

bool Trainers::includes(const Row& trainer) const { return is_among(trainer["name"].text(), listed("name")); }

Trainers recognise(const Evidence& evidence) {
  Trainers found = Trainers::all();
  std::erase_if(found.rows, [&](const Row& row) {
    return std::ranges::none_of(all_signs(row), [&](const Row& sign) { return shows(evidence, sign); });
  });
  return found;
}

std::string why_refused(const Evidence& evidence, const Trainers& trainers) {
  for (const Row& row : trainers.rows) {
    for (const Row& refusal : row["refusals"].items()) {
      if (shows(evidence, refusal["sign"])) return refusal["reason"].text();
    }
  }
  return "";
}

Names telling_files() {
  Names files;
  for (const Row& row : Trainers::all().rows) {
    for (const Row& sign : all_signs(row)) {
      if (sign["file"]) files.push_back(sign["file"].text());
    }
  }
  return distinct(files);
}

}  // namespace lorabake::trainers
