// Taking dotted names apart, and putting them together.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

namespace lorabake {

using Names = std::vector<std::string>;
using Words = std::initializer_list<std::string_view>;

std::string concatenated(Words pieces);
template <class... Pieces>
std::string cat(const Pieces&... pieces) {
  return concatenated({std::string_view(pieces)...});
}

inline bool holds(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }
bool is_number(std::string_view name);

std::string without_prefix(std::string_view name, std::string_view prefix);
std::string without_suffix(std::string_view name, std::string_view suffix);
// What precedes the last dot, and what follows it. Without a dot, the whole name follows.
std::string parent_level(std::string_view name);
std::string last_level(std::string_view name);

// `old` must not be empty.
std::string replaced(std::string_view name, std::string_view old, std::string_view replacement);
std::string replaced_once(std::string name, std::string_view old, std::string_view replacement);
Names split_at(std::string_view name, char separator);
std::string joined(const Names& names, std::string_view separator);
// Each name once, where it first occurs.
Names distinct(const Names& names);
// Each of `starts` before each of `ends`.
Names combined(const Names& starts, const Names& ends);

template <class List = Words>
bool is_among(std::string_view name, const List& list) {
  return std::find(std::begin(list), std::end(list), name) != std::end(list);
}

template <class List = Words>
bool starts_with_any(std::string_view name, const List& list) {
  return std::any_of(std::begin(list), std::end(list), [name](std::string_view one) { return name.starts_with(one); });
}

template <class List = Words>
bool ends_with_any(std::string_view name, const List& list) {
  return std::any_of(std::begin(list), std::end(list), [name](std::string_view one) { return name.ends_with(one); });
}

template <class Item>
void append(std::vector<Item>& list, std::vector<Item> more) {
  list.insert(list.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

}  // namespace lorabake
