#pragma once

#include <algorithm>

#include "base/range.h"

namespace lorabake {

// A rectangle of a stored tensor, as contiguous f32. Its first column is a multiple of kPanelColumns.
struct Tile {
  Range rows;
  Range columns;
  float* values = nullptr;

  int64_t size() const { return rows.size() * columns.size(); }
  int64_t offset(int64_t row, int64_t column) const {
    return (row - rows.begin) * columns.size() + column - columns.begin;
  }
  float* at(int64_t row, int64_t column) const { return values + offset(row, column); }
  void clear() const { std::fill_n(values, size(), 0.0F); }
  Tile over(float* other_values) const { return {rows, columns, other_values}; }
};

}  // namespace lorabake
