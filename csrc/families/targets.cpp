#include "families/targets.h"

#include <utility>

#include "base/cancellation.h"
#include "base/limits.h"
#include "base/phrases.h"

namespace lorabake::families {
namespace {

Shape row_shape(const TargetPtr& target) {
  const Shape& axes = shape_of(target);
  return {axes.begin() + std::min<int64_t>(is_stack(target) ? 2 : 1, std::ssize(axes)), axes.end()};
}

TargetPtr make_target(int64_t rows, Shape other_axes, std::vector<Placement> placements, std::string refusal) {
  other_axes.insert(other_axes.begin(), rows);
  return std::make_shared<Target>(
      Target{{}, {std::move(other_axes), false}, std::move(placements), Growth::kNone, std::move(refusal)});
}

// The span goes on whichever stored axis holds the parameter's rows.
Placement with_rows(Placement placement, Span span) {
  (placement.transposed ? placement.columns : placement.rows) = std::move(span);
  return placement;
}

template <class Selection>
TargetPtr with_selected_rows(const TargetPtr& target, const Selection& rows, int64_t count) {
  std::vector<Placement> placements;
  for (const Placement& placement : target->placements) {
    for (Span& span : select(placement.module_rows(), rows))
      placements.push_back(with_rows(placement, std::move(span)));
  }
  return make_target(count, row_shape(target), std::move(placements), target->refusal);
}

bool carries_on(const Placement& last, const Placement& next) {
  return !last.transposed && !next.transposed && !last.rows.order && !next.rows.order && last.tensor == next.tensor &&
         last.rows.stored.end == next.rows.stored.begin && last.rows.sources().end == next.rows.from &&
         last.columns == next.columns && last.width == next.width && last.added == next.added;
}

bool are_equal(const Target& first, const Target& second) {
  return first.shape.axes == second.shape.axes && first.shape.experts == second.shape.experts &&
         first.placements == second.placements && first.grows == second.grows && first.refusal == second.refusal;
}

}  // namespace

bool can_be_stack(const Shape& shape) { return shape.size() == 3 && element_count(shape) != 0; }
int64_t row_count(const TargetPtr& target) { return target->shape.rows; }
int64_t column_count(const TargetPtr& target) { return element_count(row_shape(target)); }

std::vector<Target> named_targets(const Parameters& parameters) {
  std::vector<Target> targets;
  std::map<const Target*, size_t> places;
  for (const auto& [name, target] : parameters) {
    const auto [place, is_new] = places.try_emplace(target.get(), targets.size());
    if (is_new) targets.emplace_back(*target).names.clear();
    targets[place->second].names.push_back(name);
  }
  return targets;
}

void add_aliases(Parameters& parameters, const Named& aliases) {
  cancellation_point();
  Parameters claims;
  for (const auto& [name, target] : aliases) {
    if (parameters.contains(name)) continue;
    TargetPtr& claim = claims.add(name, target);
    if (claim && claim != target && !are_equal(*claim, *target)) claim = nullptr;
  }
  for (const auto& [name, target] : claims) {
    if (target) parameters.add(name, target);
  }
}

TargetPtr whole(const std::string& tensor, const Shape& shape, bool is_stacked) {
  const ModuleShape module(shape, is_stacked);
  return std::make_shared<Target>(Target{{}, module, {Placement::whole(tensor, module)}, Growth::kNone, {}});
}

TargetPtr reshaped(const TargetPtr& target, const Shape& shape, bool is_stacked) {
  return edited(target, [&](Target& copy) {
    copy.shape = {shape, is_stacked};
    for (Placement& placement : copy.placements) {
      const float added = std::exchange(placement.added, 0);
      if (placement.is_whole(target->shape)) placement = Placement::whole(placement.tensor, copy.shape);
      placement.added = added;
    }
  });
}

TargetPtr refused(const TargetPtr& target, const std::string& reason) {
  return edited(target, [&](Target& copy) {
    if (copy.refusal.empty()) copy.refusal = reason;
  });
}

TargetPtr add_constant(const TargetPtr& target, double constant) {
  return edited(target, [constant](Target& copy) {
    for (Placement& placement : copy.placements) placement.added += static_cast<float>(constant);
  });
}

TargetPtr transpose(const TargetPtr& target) {
  std::vector<Placement> placements = target->placements;
  for (Placement& placement : placements) placement.transposed = !placement.transposed;
  return make_target(column_count(target), {row_count(target)}, std::move(placements), target->refusal);
}

TargetPtr take_rows(const TargetPtr& target, Range rows) { return with_selected_rows(target, rows, rows.size()); }

TargetPtr take_rows(const TargetPtr& target, const Order& rows) {
  return with_selected_rows(target, rows, std::ssize(*rows));
}

TargetPtr take_columns(const TargetPtr& target, const Order& columns) {
  return transpose(take_rows(transpose(target), columns));
}

TargetPtr concatenate(const Targets& parts) {
  std::vector<Placement> placements;
  std::string refusal;
  int64_t offset = 0;
  for (const TargetPtr& part : parts) {
    for (const Placement& placement : part->placements) {
      Placement next = with_rows(placement, shifted(placement.module_rows(), offset));
      if (!placements.empty() && carries_on(placements.back(), next)) {
        placements.back().rows.stored.end = next.rows.stored.end;
      } else {
        placements.push_back(std::move(next));
      }
    }
    offset = element_count({offset + row_count(part)});
    if (refusal.empty()) refusal = part->refusal;
  }
  return make_target(offset, row_shape(parts.front()), std::move(placements), std::move(refusal));
}

TargetPtr side_by_side(const Targets& parts) {
  Targets turned;
  for (const TargetPtr& part : parts) turned.push_back(transpose(part));
  return transpose(concatenate(turned));
}

TargetPtr stack(const Targets& experts) {
  Shape shape = shape_of(experts.front());
  shape.insert(shape.begin(), std::ssize(experts));
  return edited(concatenate(experts), [&](Target& all) { all.shape = {shape, true}; });
}

Targets unstack(const TargetPtr& target) {
  cancellation_point();
  const int64_t count = shape_of(target)[0];
  const int64_t rows = shape_of(target)[1];
  if (count > limit::kExperts) {
    throw Error(code::kUnsupported,
                cat("A stack of ", grouped(count), " experts is over the limit of ", grouped(limit::kExperts), "."));
  }
  std::vector<std::vector<Placement>> placements(count);
  for (const Placement& placement : target->placements) {
    const Range held = placement.module_rows().sources();
    for (int64_t expert = rows == 0 ? count : held.begin / rows; expert < count && expert * rows < held.end; ++expert) {
      for (Span& piece : select(placement.module_rows(), Range{expert, expert + 1}.scaled(rows))) {
        placements[expert].push_back(with_rows(placement, std::move(piece)));
      }
    }
  }
  Targets experts;
  for (auto& own : placements) experts.push_back(make_target(rows, row_shape(target), std::move(own), target->refusal));
  return experts;
}

Targets split(const TargetPtr& target, const Indices& sizes) {
  Targets parts;
  if (is_stack(target)) {
    std::vector<Targets> by_expert;
    for (const TargetPtr& expert : unstack(target)) by_expert.push_back(split(expert, sizes));
    for (const Targets& part : zipped(by_expert)) parts.push_back(stack(part));
    return parts;
  }
  int64_t start = 0;
  for (const int64_t size : sizes) {
    parts.push_back(take_rows(target, Range{start, start + size}));
    start += size;
  }
  return parts;
}

TargetPtr join(const Targets& parts) {
  if (!is_stack(parts.front())) return concatenate(parts);
  std::vector<Targets> by_part;
  for (const TargetPtr& part : parts) by_part.push_back(unstack(part));
  Targets experts;
  for (const Targets& expert : zipped(by_part)) experts.push_back(concatenate(expert));
  return stack(experts);
}

bool can_join(const Targets& parts) {
  return std::ranges::all_of(parts, [&](const TargetPtr& part) {
    return part && part->shape.experts == parts.front()->shape.experts && row_shape(part) == row_shape(parts.front());
  });
}

std::vector<Targets> zipped(const std::vector<Targets>& lists) {
  std::vector<Targets> result(lists.front().size());
  for (const Targets& list : lists) {
    for (size_t place = 0; place < result.size(); ++place) result[place].push_back(list.at(place));
  }
  return result;
}

}  // namespace lorabake::families
