// A map from names that keeps the order in which they came, since the first of several often counts.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lorabake {

template <class Item>
class ByName {
 public:
  using Entry = std::pair<std::string, Item>;

  // Adding a name invalidates pointers and iterators. The names themselves must not be changed through them.
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }
  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }

  bool contains(std::string_view name) const { return places_.contains(name); }
  const Item* find(std::string_view name) const {
    const auto place = places_.find(name);
    return place == places_.end() ? nullptr : &entries_[place->second].second;
  }
  Item* find(std::string_view name) { return const_cast<Item*>(std::as_const(*this).find(name)); }
  // An empty item if the name is not there.
  Item get(std::string_view name) const {
    const Item* found = find(name);
    return found != nullptr ? *found : Item();
  }

  // A name that is there already keeps its item, which is returned.
  Item& add(std::string name, Item item = {}) {
    const auto [place, is_new] = places_.try_emplace(name, entries_.size());
    if (is_new) entries_.emplace_back(std::move(name), std::move(item));
    return entries_[place->second].second;
  }
  // It keeps only its place.
  void set(std::string name, Item item) {
    const auto [place, is_new] = places_.try_emplace(name, entries_.size());
    if (is_new) {
      entries_.emplace_back(std::move(name), std::move(item));
    } else {
      entries_[place->second].second = std::move(item);
    }
  }
  template <class Entries>
  void set_all(const Entries& entries) {
    for (const auto& [name, item] : entries) set(name, item);
  }

  // The entries for which `keeps(name, item)` holds.
  template <class Keeps>
  ByName filtered(Keeps keeps) const {
    ByName result;
    for (const auto& [name, item] : entries_) {
      if (keeps(name, item)) result.add(name, item);
    }
    return result;
  }

  template <class Test>
  bool any_name(const Test& test) const {
    for (const Entry& entry : entries_) {
      if (test(entry.first)) return true;
    }
    return false;
  }

  std::vector<std::string> names() const {
    std::vector<std::string> result;
    result.reserve(size());
    for (const Entry& entry : entries_) result.push_back(entry.first);
    return result;
  }

 private:
  std::vector<Entry> entries_;
  std::map<std::string, size_t, std::less<>> places_;  // sorted: whoever chose the names could choose a hash's buckets
};

}  // namespace lorabake
