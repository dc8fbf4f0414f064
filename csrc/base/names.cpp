#include "base/names.h"

#include <set>

namespace lorabake {

std::string concatenated(Words pieces) {
  size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  std::string result;
  result.reserve(size);
  for (const std::string_view piece : pieces) result += piece;
  return result;
}

bool is_number(std::string_view name) {
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string without_prefix(std::string_view name, std::string_view prefix) {
  return std::string(name.substr(name.starts_with(prefix) ? prefix.size() : 0));
}

std::string without_suffix(std::string_view name, std::string_view suffix) {
  return std::string(name.substr(0, name.size() - (name.ends_with(suffix) ? suffix.size() : 0)));
}

std::string parent_level(std::string_view name) {
  return std::string(name.substr(0, holds(name, ".") ? name.rfind('.') : 0));
}

std::string last_level(std::string_view name) { return std::string(name.substr(name.rfind('.') + 1)); }

std::string replaced(std::string_view name, std::string_view old, std::string_view replacement) {
  std::string result;
  for (size_t at = name.find(old); at != std::string_view::npos; at = name.find(old)) {
    result.append(name.substr(0, at)).append(replacement);
    name.remove_prefix(at + old.size());
  }
  return result.append(name);
}

std::string replaced_once(std::string name, std::string_view old, std::string_view replacement) {
  if (const size_t at = name.find(old); at != std::string::npos) name.replace(at, old.size(), replacement);
  return name;
}

Names split_at(std::string_view name, char separator) {
  Names parts;
  for (size_t at = name.find(separator); at != std::string_view::npos; at = name.find(separator)) {
    parts.emplace_back(name.substr(0, at));
    name.remove_prefix(at + 1);
  }
  parts.emplace_back(name);
  return parts;
}

std::string joined(const Names& names, std::string_view separator) {
  std::string result;
  for (const std::string& name : names) result.append(&name == names.data() ? "" : separator).append(name);
  return result;
}

Names distinct(const Names& names) {
  Names result;
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (seen.insert(name).second) result.push_back(name);
  }
  return result;
}

Names combined(const Names& starts, const Names& ends) {
  Names result;
  for (const std::string& start : starts) {
    for (const std::string& end : ends) result.push_back(start + end);
  }
  return result;
}

}  // namespace lorabake
