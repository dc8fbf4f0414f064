// Reads and checks a name map. docs/language-models.md has the format.

#include <cmath>

#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"
#include "families/name_map.h"
#include "formats/json_text.h"

namespace lorabake::families {
namespace {

constexpr size_t kLongestMappedName = 512;

// Each entry is tried on every name of the model, and parts that are packed in turn multiply.
constexpr int64_t kMostRenames = 1000;
constexpr int64_t kMostPackings = 32;
constexpr int64_t kMostRopeHeads = 256;
constexpr size_t kMostParts = 64;  // of all packed modules
constexpr int64_t kMostPackedParts = 2;

bool is_mapped_name(std::string_view name) { return name.size() <= kLongestMappedName && is_printable(name); }

// 0 unless it is a whole number above that.
int64_t count_in(const Value& value) {
  const double number = value.number().value_or(0);
  return number > 0 && std::isfinite(number) && std::floor(number) == number
             ? static_cast<int64_t>(std::min(number, 0x1p40))
             : 0;
}

Error wrong_entry(const NameMap& map, const Value& value, const std::string& what, const std::string& expected) {
  return map.invalid(cat("has ", quoted(value), " for the ", what, ", which must be ", expected));
}

const Value::Object& section_of(const NameMap& map, const Value& document, std::string_view field, int64_t most) {
  const Value& section = document[field];
  if (!section.is_null() && !section.is_object())
    throw wrong_entry(map, section, "field " + quoted_name(field), "an object, {\"name\": ...}");
  if (std::ssize(section.members()) > most) {
    throw map.invalid(cat("is over the limit of ", grouped(most), " entries in ", quoted_name(field)));
  }
  for (const Member& entry : section.members()) {
    // An empty prefix is the way to put something before every name.
    if (is_mapped_name(entry.key) && (!entry.key.empty() || field == "prefix")) continue;
    throw map.invalid(text("has a name in ", quoted_name(field), " that is empty, not text, or over ",
                           kLongestMappedName, " characters"));
  }
  return section.members();
}

bool are_query_key_value(const Names& parts) {
  const auto names = [&](size_t part, const char* words) {
    return pattern(cat("(?<![a-vx-z])(", words, ")(?![a-z])")).search(parts[part]);
  };
  return parts.size() == 3 && names(0, "query|q") && names(1, "key|k") && names(2, "value|v");
}

Packing packing_in(const NameMap& map, const std::string& name, const Value& entry) {
  for (const Member& field : entry.members()) {
    if (is_among(field.key, {"parts", "sizes"})) continue;
    throw wrong_entry(map, entry, "packed module " + quoted_name(name), R"(only "parts" and "sizes")");
  }
  const Value& parts = entry.is_object() ? entry["parts"] : entry;
  Packing packing = {name, {}};
  for (const Value& part : parts.items()) {
    if (!part.text().empty() && is_mapped_name(part.text())) packing.parts.push_back(part.text());
  }
  if (packing.parts.empty() || distinct(packing.parts).size() != parts.items().size()) {
    throw wrong_entry(map, parts, "parts of " + quoted_name(name), "a list of different names");
  }
  if (const Value& sizes = entry["sizes"]; !sizes.is_null()) {
    for (const Value& size : sizes.items()) packing.proportions.push_back(count_in(size));
    if (packing.proportions.size() == packing.parts.size() && std::ranges::min(packing.proportions) > 0) return packing;
    throw wrong_entry(map, sizes, "sizes of " + quoted_name(name),
                      text(packing.parts.size(), " whole numbers above 0"));
  }
  for (Packing known : usual_packings()) {
    known.packed = name;
    if (known.parts == packing.parts) return known;
  }
  if (packing.parts.size() == 1) packing.proportions = {1};
  packing.sizes = are_query_key_value(packing.parts) ? kQkvSizes : kAnySizes;
  return packing;
}

void check_parts(const NameMap& map) {
  Names parts;
  Names endings;
  for (const Packing& packing : map.packings) {
    append(parts, combined({"."}, packing.parts));
    endings.push_back("." + packing.packed);
  }
  const auto is_packed = [&](const std::string& part) { return ends_with_any(part, endings); };
  if (parts.size() <= kMostParts && std::ranges::count_if(parts, is_packed) <= kMostPackedParts) return;
  throw map.invalid(
      text("is over the limit of ", kMostParts, " parts of packed modules, ", kMostPackedParts, " of them packed too"));
}

}  // namespace

Error NameMap::invalid(const std::string& problem) const {
  return Error(code::kInvalidConfig, cat(label, " ", problem, "."));
}

std::string NameMap::rename(std::string name) const {
  for (const auto& [where, old, replacement] : renames) {
    const size_t at =
        where == Where::kSuffix ? (name.ends_with(old) ? name.size() - old.size() : std::string::npos) : name.find(old);
    if (at == std::string::npos || (where == Where::kPrefix && at != 0)) continue;
    if (!replacement) return "";
    if (name.replace(at, old.size(), *replacement).size() <= kLongestMappedName) continue;
    throw invalid(text("makes a name over the limit of ", kLongestMappedName, " characters: ", quoted_name(name)));
  }
  return name;
}

NameMap read_name_map(const Value& document, const std::string& label) {
  const Names fields = {"version", "substring", "prefix", "suffix", "packed", "rope_heads"};
  NameMap map;
  map.label = label;
  for (const Member& field : document.members()) {
    if (is_among(field.key, fields)) continue;
    throw map.invalid(cat("has the unknown field ", quoted_name(field.key), ". Its fields are ", joined(fields, ", ")));
  }
  if (document["version"].number() != 1) {
    throw map.invalid(
        cat(document.contains("version") ? "has the version " + quoted(document["version"]) : "gives no version",
            ". This release reads \"version\": 1"));
  }
  using enum NameMap::Where;
  for (const auto& [where, field] : {std::pair(kSubstring, "substring"), {kPrefix, "prefix"}, {kSuffix, "suffix"}}) {
    for (const auto& [old, value] : section_of(map, document, field, kMostRenames)) {
      const bool is_name = value.as<std::string>() != nullptr && is_mapped_name(value.text());
      if (!is_name && !value.is_null())
        throw wrong_entry(map, value, cat(field, " rule ", quoted_name(old)), "text or null");
      map.renames.push_back({where, old, is_name ? std::optional(value.text()) : std::nullopt});
    }
  }
  for (const auto& [name, entry] : section_of(map, document, "packed", kMostPackings))
    map.packings.push_back(packing_in(map, name, entry));
  check_parts(map);
  for (const auto& [name, heads] : section_of(map, document, "rope_heads", kMostRopeHeads)) {
    if (count_in(heads) == 0)
      throw wrong_entry(map, heads, "rope_heads entry " + quoted_name(name), "a whole number above 0");
    map.rope_heads.set(name, count_in(heads));
  }
  return map;
}

}  // namespace lorabake::families
