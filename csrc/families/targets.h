// Targets made from other targets: cut, reordered, transposed, joined and stacked, with their placements following.
#pragma once

#include "base/by_name.h"
#include "base/names.h"
#include "families/order_pool.h"
#include "layout/layout.h"

namespace lorabake::families {

// Its own `names` stay empty until `named_targets`.
using TargetPtr = std::shared_ptr<const Target>;
using Targets = std::vector<TargetPtr>;
// Every name that a component answers to.
using Parameters = ByName<TargetPtr>;
using Named = std::vector<Parameters::Entry>;

inline const Shape& shape_of(const TargetPtr& target) { return target->shape.axes; }
inline size_t axes_of(const TargetPtr& target) { return target->shape.axes.size(); }
inline bool is_stack(const TargetPtr& target) { return target->shape.experts != 0; }
// Whether it has three axes, and weights.
bool can_be_stack(const Shape& shape);
int64_t row_count(const TargetPtr& target);
int64_t column_count(const TargetPtr& target);

// One target for each distinct object, under all its names.
std::vector<Target> named_targets(const Parameters& parameters);
// Adds the names that are free. One that two different targets claim is given to neither.
void add_aliases(Parameters& parameters, const Named& aliases);
inline Named as_named(const Parameters& parameters) { return {parameters.begin(), parameters.end()}; }

template <class Edit>
TargetPtr edited(const TargetPtr& target, Edit edit) {
  auto copy = std::make_shared<Target>(*target);
  edit(*copy);
  return copy;
}

// The parameter that is exactly this stored tensor.
TargetPtr whole(const std::string& tensor, const Shape& shape, bool is_stacked = false);
// The same elements in another shape. Unless it is a whole tensor, that must be the same matrix.
TargetPtr reshaped(const TargetPtr& target, const Shape& shape, bool is_stacked = false);
// With a refusal. One that it has already stays.
TargetPtr refused(const TargetPtr& target, const std::string& reason);
// The parameter that gives `target` once `constant` is added to it.
TargetPtr add_constant(const TargetPtr& target, double constant);

TargetPtr transpose(const TargetPtr& target);
// target[rows], and target[:, columns]
TargetPtr take_rows(const TargetPtr& target, Range rows);
TargetPtr take_rows(const TargetPtr& target, const Order& rows);
TargetPtr take_columns(const TargetPtr& target, const Order& columns);
// The rows, or the columns, of all parts, one part after another.
TargetPtr concatenate(const Targets& parts);
TargetPtr side_by_side(const Targets& parts);

TargetPtr stack(const Targets& experts);
Targets unstack(const TargetPtr& target);
// Consecutive parts of `sizes` rows each, and the reverse. In a stack, every expert is cut.
Targets split(const TargetPtr& target, const Indices& sizes);
TargetPtr join(const Targets& parts);
// Whether the parts agree in everything but their number of rows.
bool can_join(const Targets& parts);
// The lists' first items, then their second ones, and so on.
std::vector<Targets> zipped(const std::vector<Targets>& lists);

}  // namespace lorabake::families
