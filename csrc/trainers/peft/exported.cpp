// A trainer's own module names, and factors that experts share.
//
// A shared factor is stored once, with 1 as its axis of experts. The other factor is either a stack beside it, or one
// matrix in each of the modules experts.N.NAME.

#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

// Each factor's canonical suffix, and its spelling.
constexpr std::pair<const char*, const char*> kSides[] = {{kDown, kPeftDown}, {kUp, kPeftUp}};

// The most that one of its factors has, or 0.
int64_t experts_in(const Layer& layer) {
  int64_t count = 0;
  for (const auto& [suffix, spelling] : kSides) {
    const Tensor* factor = layer.get(suffix);
    if (factor != nullptr && factor->shape().size() == 3) count = std::max(count, factor->rows());
  }
  return count;
}

void repeat_shared_factor(Layer& layer, int64_t experts) {
  for (const auto& [suffix, spelling] : kSides) {
    const Tensor* factor = layer.get(suffix);
    if (factor == nullptr || factor->shape().size() != 3 || factor->rows() != 1) continue;
    const Shape strides = strides_of(*factor);
    layer.put(spelling,
              strided(*factor, {experts, factor->shape()[1], factor->shape()[2]}, {0, strides[1], strides[2]}));
  }
}

}  // namespace

void drop_placeholders(Layers& layers, const Trainers& trainers) {
  std::erase_if(layers, [endings = trainers.listed("placeholders")](const Layer& layer) {
    return ends_with_any(layer.name, endings) &&
           std::ranges::all_of(layer.parts, [](const auto& part) { return part.second.elements() == 0; });
  });
}

void share_out_factors(Layers& layers) {
  ByName<Layer> lone;
  for (Layer& layer : layers) {
    const int64_t experts = parent_level(layer.name).ends_with(".experts") ? experts_in(layer) : 0;
    if (experts == 1 && layer.parts.size() == 1) lone.set(layer.name, layer);
    if (experts > 1) repeat_shared_factor(layer, experts);
  }
  if (lone.empty()) return;
  std::set<std::string> taken;
  for (Layer& layer : layers) {
    const Layer* shared = lone.find(pattern(R"((\.experts\.)\d+\.)").replace_all(layer.name, "\\1"));
    for (const auto& [suffix, spelling] : kSides) {
      const Tensor* factor = shared != nullptr && !layer.has(suffix) ? shared->get(suffix) : nullptr;
      if (factor == nullptr) continue;
      const Shape strides = strides_of(*factor);
      layer.put(spelling, strided(*factor, {factor->shape()[1], factor->shape()[2]}, {strides[1], strides[2]}));
      taken.insert(shared->name);
    }
  }
  std::erase_if(layers, [&](const Layer& layer) { return taken.contains(layer.name); });
}

Names other_names(const Layer& layer, const Trainers& trainers) {
  Names names;
  const std::string path = layer.path();
  for (const Row& trainer : layer.has(kDown) ? trainers.rows : std::vector<Row>()) {
    for (const Row& rename : trainer["renames"].items()) {
      const Match match = pattern(rename.items()[0].text()).fullmatch(path);
      if (match) names.push_back(without_suffix(layer.name, path) + match.expand(rename.items()[1].text()));
    }
  }
  return names;
}

}  // namespace lorabake::trainers
