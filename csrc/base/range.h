#pragma once

#include <algorithm>
#include <cstdint>

namespace lorabake {

// The indices from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const Range&) const = default;
  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  bool overlaps(Range other) const { return !intersect(other).empty(); }
  Range intersect(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range scaled(int64_t factor) const { return {begin * factor, end * factor}; }
  // The smallest range of whole units that holds this one.
  Range aligned(int64_t unit) const { return {begin / unit * unit, (end + unit - 1) / unit * unit}; }
};

inline int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }

}  // namespace lorabake
