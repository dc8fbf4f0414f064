#include "adapter/shape_checks.h"

#include "base/limits.h"

namespace lorabake {
namespace {

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

bool fits(const Patch& patch, const ModuleShape& shape) {
  // Some writers drop leading axes of size 1.
  return patch.expected.fits(shape) ||
         (!patch.full_shape.empty() && squeezed(patch.full_shape) == squeezed(shape.axes));
}

// Whether the patch may enlarge the target to this shape. Zeros are a sound start for new input columns, but new rows
// (tokens) need values of their own.
bool may_grow_to(const Patch& patch, const Target& target, const ModelTensor& stored, const ModuleShape& grown) {
  if (grown.rows < target.shape.rows || grown.columns < target.shape.columns) return false;
  if (patch.may_grow) return true;
  if (target.grows == Growth::kColumns) return grown.rows == target.shape.rows;
  const bool has_values = (patch.replaces && !patch.full_shape.empty()) || stored.shape == grown.axes;
  return target.grows == Growth::kRows && grown.columns == target.shape.columns && has_values;
}

std::optional<ModuleShape> other_view(const Patch& patch, const Target& target, const ModelTensor& stored) {
  const ModuleShape& shape = target.shape;
  if (target.placements.size() != 1 || !target.placements.front().is_whole(shape)) return std::nullopt;
  if (patch.expected.experts != 0)
    return shape.axes.size() == 3 ? std::optional(ModuleShape(shape.axes, true)) : std::nullopt;
  if (shape.axes.empty() || shape.experts != 0 || shape.axes != stored.tensor.shape()) return std::nullopt;

  Shape axes = stored.shape;
  if (patch.expected.rows != 0) axes[0] = patch.expected.rows;
  if (patch.expected.columns != 0 && axes.size() > 1) axes[1] = patch.expected.columns / shape.kernel();
  const ModuleShape grown(axes, false);
  return may_grow_to(patch, target, stored, grown) ? std::optional(grown) : std::nullopt;
}

// Throws if the tensor would grow past the limit. An adapter that holds every value may make it as large as itself.
void check_growth(const Patch& patch, const ModelTensor& stored, const ModuleShape& grown) {
  if (grown.experts != 0) return;
  Shape result = stored.shape;  // with what earlier patches have added, perhaps on another axis
  for (size_t axis = 0; axis < result.size(); ++axis) result[axis] = std::max(result[axis], grown.axes[axis]);
  const int64_t held = patch.full_shape.empty() ? 0 : element_count(patch.full_shape);
  const int64_t most = std::max(
      {stored.tensor.elements() * limit::kMostGrowth, limit::kFreeGrowthWeights, held, element_count(stored.shape)});
  if (element_count(result) <= most) return;
  throw Error(code::kUnsupported, "it enlarges ", stored.tensor.name(), " from ", shape_text(stored.tensor.shape()),
              " to ", shape_text(result), ", which is over the limit of ", limit::kMostGrowth, " times");
}

void check_placement(const Placement& placement, const ModelTensor& stored) {
  const Tensor& tensor = stored.tensor;
  if (!tensor.type().encodable) {
    throw Error(code::kUnsupported, "the model's ", tensor.name(), " is of type ", tensor.type().name,
                ", which cannot be merged into; use a base with floating-point or GGUF-quantized weights");
  }
  if (placement.width <= 0 || tensor.elements() % placement.width != 0 ||
      placement.columns.stored.end > placement.width ||
      placement.rows.stored.end > tensor.elements() / placement.width) {
    throw Error(code::kShapeMismatch, "the layout does not fit the model's ", tensor.name(), " ",
                shape_text(tensor.shape()));
  }
}

}  // namespace

Target match_target(const Patch& patch, const Target& target, const ModelTensor& stored) {
  const bool has_weights = target.shape.rows * target.shape.columns > 0;
  if (has_weights && fits(patch, target.shape)) return target;
  const std::optional<ModuleShape> view = has_weights ? other_view(patch, target, stored) : std::nullopt;
  if (!view || !fits(patch, *view)) {
    throw Error(code::kShapeMismatch, "it is for a weight of ",
                patch.full_shape.empty() ? patch.expected.describe() : shape_text(patch.full_shape),
                ", but the model's ", stored.tensor.name(),
                target.shape.axes == stored.tensor.shape() ? " is " : " has for it ", shape_text(target.shape.axes));
  }
  check_growth(patch, stored, *view);
  const Type& type = stored.tensor.type();
  if (view->experts == 0 && view->columns != target.shape.columns &&
      (view->columns % type.block_weights != 0 || view->axes.back() % type.block_weights != 0 ||
       target.shape.columns % type.block_weights != 0)) {
    throw Error(code::kUnsupported, "it widens ", stored.tensor.name(), " to ", shape_text(view->axes), ", which ",
                type.name, " blocks do not fit; use a base that holds this tensor as floats");
  }
  Target result = target;
  result.shape = *view;
  result.placements = {Placement::whole(stored.tensor.name(), *view)};
  return result;
}

void check_placements(const Target& target, const std::vector<const ModelTensor*>& stored) {
  std::map<const ModelTensor*, int64_t> covered;
  for (size_t i = 0; i < stored.size(); ++i) {
    const Placement& placement = target.placements[i];
    check_placement(placement, *stored[i]);
    covered[stored[i]] += placement.rows.stored.size() * placement.columns.stored.size();
    if (covered[stored[i]] > stored[i]->tensor.elements()) {
      throw Error(code::kShapeMismatch, "the layout's places for it in ", placement.tensor, " overlap");
    }
  }
  // A model may store only a part of a parameter, but a patch is computed for whole rows of it.
  int64_t capacity = 0;
  for (const auto& [each, count] : covered) capacity += each->tensor.elements();
  if (element_count(target.shape.axes) / limit::kMostGrowth > capacity) {
    throw Error(code::kShapeMismatch, "the layout gives it the shape ", shape_text(target.shape.axes),
                ", which is over the limit of ", limit::kMostGrowth, " times the size of the tensors that store it");
  }
}

void check_expansion(const Patch& patch, const ModuleShape& shape) {
  const int64_t proportional =
      std::min(patch.stored_values, limit::kMostEarnedExpansion / limit::kExpansionPerStoredValue) *
      limit::kExpansionPerStoredValue;
  const int64_t most = element_count(shape.axes) + limit::kFreeExpansion + proportional;
  if (patch.expanded_values <= static_cast<double>(most)) return;
  throw Error(code::kUnsupported, "what its factors multiply out to is over the limit of ", most,
              " values for a weight of ", shape_text(shape.axes));
}

bool spans_tensors(const BoundPatch& bound) {
  const auto is_elsewhere = [&](const Site& site) { return site.tensor != bound.sites.front().tensor; };
  if (std::ranges::none_of(bound.sites, is_elsewhere)) return false;
  const auto holds_part_of_a_row = [&](const Site& site) {
    return site.placement.module_columns().stored.size() != bound.shape.columns;
  };
  const std::optional<DoraMagnitude>& magnitude = bound.patch.magnitude;
  const Footprint::Reads reads = bound.patch.footprint.reads;
  if (reads == Footprint::Reads::kRowGroup || (magnitude && magnitude->axis == Axis::kChannels)) return true;
  return (magnitude || reads == Footprint::Reads::kRow) && std::ranges::any_of(bound.sites, holds_part_of_a_row);
}

}  // namespace lorabake
