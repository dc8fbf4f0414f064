#include "checks/layout_fit.h"

#include <map>

namespace lorabake {
namespace {

// The number of weights that the layout places in each of this role's tensors. A double, since it may be of any size.
std::map<std::string_view, double> placed_sizes(const Layout& layout, const std::string& role) {
  std::map<std::string_view, double> sizes;
  for (const Component& component : layout.components) {
    if (component.role != role) continue;
    for (const Target& target : component.targets) {
      for (const Placement& placement : target.placements) {
        double& size = sizes[placement.tensor];
        size = std::max(size, static_cast<double>(placement.rows.stored.end) * static_cast<double>(placement.width));
      }
    }
  }
  return sizes;
}

}  // namespace

// A smaller model's placements would fit within a larger one's tensors, and land on the wrong weights. But a layout
// places each tensor whole under its own name, so it shows their sizes.
void check_layout_fits(const Layout& layout, const std::string& label, const ModelInfo& model,
                       const TensorList& tensors, const std::string& role) {
  const auto misfit = [&](const auto&... why) {
    return Error(code::kWrongModel, label, " is the layout of another model than ", model.label, ": ", why...);
  };
  const bool is_only_model = std::ranges::all_of(
      layout.components, [&](const Component& each) { return each.role == role || !each.absent_flag.empty(); });
  const std::string architecture = model.architecture();
  if (is_only_model && !architecture.empty() && !layout.architecture.empty() && architecture != layout.architecture) {
    throw misfit("it is for ", layout.architecture, ", not ", architecture);
  }
  const std::map<std::string_view, double> sizes = placed_sizes(layout, role);
  for (const Tensor* tensor : tensors) {
    const auto size = sizes.find(tensor->name());
    if (size != sizes.end() && size->second != static_cast<double>(tensor->elements())) {
      throw misfit("it has another size for ", tensor->name(), " than ", shape_text(tensor->shape()));
    }
  }
}

}  // namespace lorabake
