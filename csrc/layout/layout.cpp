#include "layout/layout.h"

#include <map>

#include "base/limits.h"

namespace lorabake {
namespace {

// A layout file's `absent_flag` by role. The values are part of the format, whatever a command accepts.
constexpr std::pair<std::string_view, std::string_view> kAbsentFlags[] = {{"model", "-m"},
                                                                          {"diffusion_model", "--diffusion-model"},
                                                                          {"clip_l", "--clip_l"},
                                                                          {"clip_g", "--clip_g"},
                                                                          {"t5xxl", "--t5xxl"},
                                                                          {"mmproj", "--mmproj"},
                                                                          {"llm", "-m, in an all-in-one checkpoint"},
                                                                          {"dropped", "none"}};

}  // namespace

bool Target::lies_in(std::string_view tensor) const {
  return std::ranges::find(placements, tensor, &Placement::tensor) != placements.end();
}

std::string absent_flag_of(std::string_view role) {
  for (const auto& [own, flag] : kAbsentFlags) {
    if (own == role) return std::string(flag);
  }
  throw std::logic_error(text("no component of the role ", role, " can be absent"));
}

Component direct_component(const std::string& role, const std::vector<Tensor>& tensors) {
  constexpr std::string_view kCheckpointPrefix = "model.diffusion_model.";
  Component component;
  component.name = component.role = role;
  component.prefixes.assign(kDirectPrefixes.begin(), kDirectPrefixes.end());
  component.targets.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    Target& target = component.targets.emplace_back();
    target.names = {tensor.name()};
    if (tensor.name().starts_with(kCheckpointPrefix))
      target.names.push_back(tensor.name().substr(kCheckpointPrefix.size()));
    target.shape = ModuleShape(tensor.shape(), false);
    target.placements = {Placement::whole(tensor.name(), target.shape)};
  }
  return component;
}

void check_layout(const Layout& layout) {
  std::map<const void*, int64_t> reaches;  // of each order
  int64_t indices = 0;
  const auto reach_of = [&](const Span& span) {
    if (!span.order) return span.sources().end;
    const auto [reach, is_new] = reaches.try_emplace(span.order.get(), 0);
    if (is_new) limit::kOrderIndices.check(indices += span.stored.size(), "the layout");
    return is_new ? reach->second = span.sources().end : reach->second;
  };
  for (const Component& component : layout.components) {
    for (const Target& target : component.targets) {
      limit::kPlacements.check(std::ssize(target.placements), "a target of the layout");
      for (const Placement& placement : target.placements) {
        if (reach_of(placement.module_rows()) <= target.shape.rows &&
            (target.shape.rows == 0 || reach_of(placement.module_columns()) <= target.shape.columns)) {
          continue;
        }
        throw Error(code::kInvalidFile, placement.tensor, " has a shape that its model's family does not give it");
      }
    }
  }
}

}  // namespace lorabake
