#include "layout/placement.h"

#include <span>

namespace lorabake {

ModuleShape::ModuleShape(Shape shape, bool is_stacked)
    : axes(std::move(shape)), experts(is_stacked ? axes[0] : 0), rows(axes.empty() ? 1 : axes[0]) {
  if (is_stacked) rows *= axes[1];
  columns = rows == 0 ? 0 : element_count(axes) / rows;
}

Range Span::sources() const {
  if (!order || stored.empty()) return {from, from + stored.size()};
  const auto [least, greatest] = std::ranges::minmax(std::span(*order).subspan(from, stored.size()));
  return {least, greatest + 1};
}

Span Span::clipped(Range wanted) const {
  const Range kept = stored.intersect(wanted);
  return kept.empty() ? Span{} : Span{kept, from + kept.begin - stored.begin, order};
}

Placement Placement::whole(std::string tensor, const ModuleShape& shape) {
  Placement placement;
  placement.tensor = std::move(tensor);
  placement.rows.stored = {0, shape.rows};
  placement.columns.stored = {0, shape.columns};
  placement.width = shape.columns;
  return placement;
}

bool Placement::is_whole(const ModuleShape& shape) const {
  return !transposed && added == 0 && width == shape.columns && rows.is_identity(shape.rows) &&
         columns.is_identity(shape.columns);
}

Placement Placement::clipped(Range stored_rows) const {
  Placement result = *this;
  result.rows = rows.clipped(stored_rows);
  return result;
}

}  // namespace lorabake
