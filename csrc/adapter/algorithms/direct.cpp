// Patches that hold the values themselves: differences, which are added, and replacements R, for which D = R − W.
// They are as large as the weight, so they are read band by band.

#include <cmath>
#include <map>

#include "adapter/algorithms/algorithms.h"
#include "base/limits.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

class Direct final : public LoadedPatch {
 public:
  Direct(Tensor tensor, int64_t columns, float scaling)
      : tensor_(std::move(tensor)), columns_(columns), scaling_(scaling) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    Graph::Node values = graph.input(FactorLoader::read_rows(tensor_, rows, columns_));
    return weights == nullptr ? graph.scaled(values, strength * scaling_) : graph.change(weights, values, strength);
  }

 private:
  Tensor tensor_;
  int64_t columns_;
  float scaling_;
};

class TokenRows final : public LoadedPatch {
 public:
  TokenRows(Matrix values, std::map<int64_t, int64_t> token_rows)
      : values_(std::move(values)), token_rows_(std::move(token_rows)) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    Matrix values(rows.size(), values_.columns);
    Matrix is_replaced(rows.size(), 1);
    for (auto place = token_rows_.lower_bound(rows.begin); place != token_rows_.lower_bound(rows.end); ++place) {
      std::copy_n(values_.row(place->second), values_.columns, values.row(place->first - rows.begin));
      is_replaced.values[place->first - rows.begin] = 1;
    }
    Graph::Node change = graph.change(weights, graph.input(std::move(values)), strength);
    return ggml_mul(graph.context(), change, graph.input(std::move(is_replaced)));
  }

 private:
  Matrix values_;
  std::map<int64_t, int64_t> token_rows_;  // from a token to its row of `values_`
};

Patch replacement_patch(Parameter parameter, const Tensor& tensor) {
  Patch patch = difference_patch("replacement", parameter, tensor);
  patch.footprint.reads = Footprint::Reads::kElement;
  patch.replaces = true;
  return patch;
}

Patch token_rows_patch(Module& module) {
  const Tensor values = module.require("token_rows");
  const Tensor indices = module.require("token_indices");
  if (values.shape().size() != 2 || values.rows() != indices.elements()) throw module.shape_error();
  limit::kTrainableTokens.check(indices.elements(), indices.name());
  std::map<int64_t, int64_t> token_rows;
  for (const float token : read_values(indices)) {
    // f32 holds every integer below 2^24.
    const bool is_index = token >= 0 && token < 0x1p24F && token == std::floor(token);
    if (!is_index || !token_rows.emplace(std::llround(token), std::ssize(token_rows)).second) {
      throw Error(code::kUnsupported, "its token index ", token, " is repeated or impossible");
    }
  }
  Patch patch;
  patch.algorithm = "trainable tokens";
  patch.expected = {.columns = values.columns(), .min_rows = token_rows.rbegin()->first + 1};
  patch.footprint.reads = Footprint::Reads::kElement;
  patch.replaces = true;
  patch.load = [=](FactorLoader& loader, const ModuleShape&) {
    return std::make_unique<TokenRows>(loader.matrix(values), token_rows);
  };
  return patch;
}

}  // namespace

Patch difference_patch(std::string algorithm, Parameter parameter, const Tensor& tensor, float scaling) {
  Patch patch;
  patch.algorithm = std::move(algorithm);
  patch.parameter = parameter;
  patch.expected = {.rows = tensor.rows(), .columns = tensor.columns()};
  patch.full_shape = tensor.shape();
  patch.load = [=](FactorLoader& loader, const ModuleShape& shape) {
    loader.hash_prefix(tensor);
    return std::make_unique<Direct>(tensor, shape.columns, scaling);
  };
  return patch;
}

void recognise_replacement(Module& module, std::vector<Patch>& patches) {
  if (const auto tensor = module.take("")) patches.push_back(replacement_patch(Parameter::kNamed, *tensor));
  if (const auto tensor = module.take("set_weight")) patches.push_back(replacement_patch(Parameter::kWeight, *tensor));
  if (module.has_any({"token_rows", "token_indices"})) patches.push_back(token_rows_patch(module));
}

// Takes the differences of weights, biases and norms, to which alpha never applies.
void recognise_differences(Module& module, std::vector<Patch>& patches) {
  constexpr std::pair<std::string_view, Parameter> kSuffixes[] = {{"diff", Parameter::kWeight},
                                                                  {"w_norm", Parameter::kWeight},
                                                                  {"diff_b", Parameter::kBias},
                                                                  {"b_norm", Parameter::kBias},
                                                                  {"diff_m", Parameter::kModulation}};
  for (const auto& [suffix, parameter] : kSuffixes) {
    if (const auto tensor = module.take(suffix)) patches.push_back(difference_patch("diff", parameter, *tensor));
  }
}

// ComfyUI's `reshape_weight` gives the shape to which the weight is padded with zeros before it is patched.
void recognise_reshape(Module& module, std::vector<Patch>& patches) {
  const std::optional<Tensor> sizes = module.take("reshape_weight");
  if (!sizes) return;
  if (sizes->elements() > limit::kDimensions.most) throw module.shape_error();
  const std::vector<float> shape = read_values(*sizes);
  double columns = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) columns *= shape[axis];
  for (Patch& patch : patches) {
    patch.expected.rows = std::max(patch.expected.rows, patch.expected.min_rows);  // trained tokens end the table
    const bool is_weight = patch.parameter == Parameter::kWeight;
    if (is_weight && (static_cast<float>(patch.expected.rows) != shape.front() ||
                      static_cast<double>(patch.expected.columns) != columns)) {
      throw module.shape_error();
    }
    patch.may_grow = is_weight || patch.expected.rows == std::llround(shape.front());
  }
}

}  // namespace lorabake
