#include "trainers/modules.h"

#include "base/cancellation.h"
#include "checks/adapter_scales.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

std::string canonical(const std::string& spelling) {
  const std::string_view suffix = parse_key("module." + spelling).suffix;
  return suffix.empty() ? spelling : std::string(suffix);
}

std::optional<Pair> pair_with_axes(const Layer& layer, size_t axes) {
  const Tensor* down = layer.get(kDown);
  const Tensor* up = layer.get(kUp);
  if (down == nullptr || up == nullptr || down->shape().size() != axes || up->shape().size() != axes)
    return std::nullopt;
  return Pair{*down, *up};
}

}  // namespace

std::pair<std::string, std::string> split_key(std::string_view name) {
  Key key = parse_key(name);
  if (key.suffix.empty()) return {parent_level(key.module), last_level(key.module)};
  return {std::move(key.module), std::string(key.suffix)};
}

const std::vector<Algorithm>& peft_algorithms() {
  static const std::vector<Algorithm> all = [] {
    std::vector<Algorithm> rows;
    for (const Row& row : Row("adapters", "algorithms").items()) {
      rows.push_back({row, row["peft_type"].text(), row["ranked_factors"].names(), row["whole_factors"].names()});
      for (std::string& suffix : rows.back().ranked_factors) suffix = canonical(suffix);
    }
    return rows;
  }();
  return all;
}

std::optional<Tensor> Layer::pop(std::string_view suffix) {
  if (!has(suffix)) return std::nullopt;
  Tensor part = *get(suffix);
  parts = parts.filtered([suffix](const std::string& own, const Tensor&) { return own != suffix; });
  return part;
}

void Layer::put(const std::string& spelling, const Tensor& tensor) {
  parts.set(canonical(spelling), tensor.renamed(cat(name, ".", spelling)));
}

void Layer::rename(std::string new_name) {
  for (auto& [suffix, part] : parts)
    part = part.renamed(new_name + part.name().substr(std::min(name.size(), part.name().size())));
  name = std::move(new_name);
}

std::string Layer::path() const { return without_prefix(name, kPeftPrefix); }

const Algorithm* Layer::algorithm() const {
  const auto is_here = [this](const std::string& suffix) { return has(suffix); };
  for (const Algorithm& row : peft_algorithms()) {
    const bool is_whole = !row.whole_factors.empty() && std::ranges::all_of(row.whole_factors, is_here);
    if (is_whole || std::ranges::any_of(row.ranked_factors, is_here)) return &row;
  }
  return nullptr;
}

std::optional<int64_t> Layer::rank() const {
  if (const std::optional<Pair> stacked = stack_pair()) return stacked->down.shape()[1];
  for (const Algorithm& row : peft_algorithms()) {
    for (const std::string& suffix : row.ranked_factors) {
      if (const Tensor* factor = get(suffix); factor != nullptr && !factor->shape().empty()) return factor->rows();
    }
  }
  return std::nullopt;
}

std::optional<Pair> Layer::matrix_pair() const { return pair_with_axes(*this, 2); }

std::optional<Pair> Layer::stack_pair() const {
  const std::optional<Pair> pair = pair_with_axes(*this, 3);
  if (!pair) return std::nullopt;
  const Shape& down = pair->down.shape();
  const Shape& up = pair->up.shape();
  const bool is_convolution = up[1] == down[0] && up[2] == 1;
  return up[2] == down[1] && !is_convolution ? pair : std::nullopt;
}

void Layer::transpose_product() {
  const Tensor down = transposed(*get(kUp));
  put(kPeftUp, transposed(*get(kDown)));
  put(kPeftDown, down);
}

Layers group_by_layer(const std::vector<Tensor>& tensors) {
  Layers layers;
  std::map<std::string, size_t> places;
  for (const Tensor& tensor : tensors) {
    cancellation_point();
    const auto [name, suffix] = split_key(tensor.name());
    const auto [place, is_new] = places.try_emplace(name, layers.size());
    Layer& layer = is_new ? layers.emplace_back(Layer{name}) : layers[place->second];
    // A suffix that is spelled twice keeps both tensors, for binding to report.
    layer.parts.set(layer.has(suffix) ? tensor.name() : suffix, tensor);
  }
  return layers;
}

std::vector<Tensor> tensors_of(const Layers& layers) {
  std::vector<Tensor> tensors;
  for (const Layer& layer : layers) {
    for (const auto& [suffix, part] : layer.parts) tensors.push_back(part);
  }
  return tensors;
}

AdapterData data_of(const std::string& name, const Layers& layers, const std::string& scale_source) {
  AdapterData data = {name, tensors_of(layers), {}, scale_source, {}};
  for (const Layer& layer : layers) {
    if (layer.scale) data.scalings[layer.name] = *layer.scale;
  }
  return data;
}

}  // namespace lorabake::trainers
