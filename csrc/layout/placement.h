// Where a module lies in the stored tensors.
//
// A module is a matrix: its first axis, and all the others together. A stored tensor is a matrix too: its elements in
// order, `width` to a row. Patches know only the first; a placement maps it onto a rectangle of the second.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/range.h"
#include "base/tensor.h"

namespace lorabake {

struct ModuleShape {
  Shape axes;
  int64_t experts = 0;  // if not 0, the axes are [experts, out, in] and the rows run through all experts
  int64_t rows = 0;
  int64_t columns = 0;

  ModuleShape() = default;
  ModuleShape(Shape shape, bool is_stacked);

  // A convolution's columns are its input channels, each with a kernel's weights.
  int64_t channels() const { return experts == 0 && axes.size() > 1 ? axes[1] : columns; }
  int64_t kernel() const { return columns / channels(); }
};

// A run of stored rows (or columns), and the module's row (or column) that each one holds.
struct Span {
  Range stored;
  int64_t from = 0;                                   // the first module index, or the first entry of `order`
  std::shared_ptr<const std::vector<int64_t>> order;  // null: consecutive

  int64_t source(int64_t index) const {
    const int64_t entry = from + index - stored.begin;
    return order ? (*order)[entry] : entry;
  }
  // The smallest range that holds every source.
  Range sources() const;
  Span clipped(Range wanted) const;
  bool is_identity(int64_t length) const { return !order && from == 0 && stored.begin == 0 && stored.end == length; }
  bool operator==(const Span&) const = default;
};

struct Placement {
  std::string tensor;
  Span rows;
  Span columns;
  bool transposed = false;  // stored rows hold the module's columns, and stored columns its rows
  int64_t width = 0;
  float added = 0;  // stored = module + added

  // The tensor is the module, as it is.
  static Placement whole(std::string tensor, const ModuleShape& shape);
  bool is_whole(const ModuleShape& shape) const;

  const Span& module_rows() const { return transposed ? columns : rows; }
  const Span& module_columns() const { return transposed ? rows : columns; }
  Placement clipped(Range stored_rows) const;
  bool operator==(const Placement&) const = default;

  // Calls visit(stored row, stored column, module row, module column) wherever the module row is in `wanted`.
  template <class Visit>
  void for_each_weight(Range wanted, Visit visit) const {
    const Span& outer = module_rows();
    const Span& inner = module_columns();
    for (int64_t i = outer.stored.begin; i < outer.stored.end; ++i) {
      const int64_t row = outer.source(i);
      if (!wanted.contains(row)) continue;
      for (int64_t j = inner.stored.begin; j < inner.stored.end; ++j) {
        visit(transposed ? j : i, transposed ? i : j, row, inner.source(j));
      }
    }
  }
};

}  // namespace lorabake
