// DoRA wraps an additive patch: with V = W + D, the trained weight is V ⊙ g / ‖V‖, row by row or channel by channel.
// Strength m gives W + m · (V ⊙ g / ‖V‖ − W), the one convention that is linear and returns the base at 0.
// The factors f = g / ‖V‖ are found tile by tile where tiles can hold whole rows of V. Otherwise they come from a pass
// over the weights (merge/dora_norms.cpp).

#include <cmath>
#include <limits>

#include "adapter/algorithms/algorithms.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

class DoraTerm final : public Term {
 public:
  DoraTerm(std::unique_ptr<Term> inner, const Placement& placement, Axis axis, const std::vector<float>& factors,
           float strength)
      : inner_(std::move(inner)),
        rows_(placement.rows.stored),
        columns_(placement.columns.stored),
        is_by_row_((axis == Axis::kRows) != placement.transposed) {
    const Span& span = is_by_row_ ? placement.rows : placement.columns;
    for (int64_t i = span.stored.begin; i < span.stored.end; ++i) {
      inner_gains_.push_back(strength * factors[span.source(i)]);
      weight_gains_.push_back(strength * (factors[span.source(i)] - 1));
    }
  }

  bool reads_weights() const override { return true; }

  // f · (W + D) − W, as f · D + (f − 1) · W: f is near 1, and this form does not cancel.
  void add(const Tile& delta, const float* weights) const override {
    if (!rows_.overlaps(delta.rows) || !columns_.overlaps(delta.columns)) return;
    std::vector<float> inner(delta.size());
    inner_->write(delta.over(inner.data()), nullptr);
    add_gained(delta, inner.data(), inner_gains_);
    add_gained(delta, weights, weight_gains_);
  }

 private:
  void add_gained(const Tile& delta, const float* values, const std::vector<float>& gains) const {
    const Kernels& table = kernels();
    const Range rows = rows_.intersect(delta.rows);
    const Range columns = columns_.intersect(delta.columns);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t start = delta.offset(row, columns.begin);
      if (is_by_row_) {
        table.add_scaled(delta.values + start, values + start, gains[row - rows_.begin], columns.size());
      } else {
        table.add_multiplied(delta.values + start, values + start, &gains[columns.begin - columns_.begin],
                             columns.size());
      }
    }
  }

  std::unique_ptr<Term> inner_;
  Range rows_;
  Range columns_;
  bool is_by_row_;  // of the stored tensor
  std::vector<float> inner_gains_;
  std::vector<float> weight_gains_;
};

class WholeRowDoraTerm final : public Term {
 public:
  WholeRowDoraTerm(std::shared_ptr<const Term> inner, const Placement& placement, const Matrix& magnitudes,
                   float epsilon, float strength)
      : inner_(std::move(inner)),
        rows_(placement.rows.stored),
        width_(placement.columns.stored.size()),
        epsilon_(epsilon),
        strength_(strength) {
    for (int64_t row = rows_.begin; row < rows_.end; ++row)
      magnitudes_.push_back(magnitudes.values[placement.rows.source(row)]);
  }

  bool reads_weights() const override { return true; }

  void add(const Tile& delta, const float* weights) const override {
    if (rows_.overlaps(delta.rows)) add_written(delta, weights);
  }

  void write(const Tile& delta, const float* weights) const override {
    inner_->write(delta, nullptr);
    const Kernels& table = kernels();
    const Range rows = rows_.intersect(delta.rows);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* change = delta.at(row, 0);
      const float* base = weights + delta.offset(row, 0);
      const RowGains own = gains(row, table.squared_norm_of_sum(base, change, width_));
      table.mix(change, own.inner, base, own.weights, width_);
    }
  }

  const Term* inner() const override { return inner_.get(); }

  RowGains gains(int64_t row, double squares) const override {
    const float factor = dora_factor(magnitudes_[row - rows_.begin], squares, epsilon_);
    return {strength_ * factor, strength_ * (factor - 1)};
  }

 private:
  std::shared_ptr<const Term> inner_;
  Range rows_;
  int64_t width_;
  float epsilon_;
  float strength_;
  std::vector<float> magnitudes_;
};

class Dora final : public LoadedPatch {
 public:
  Dora(std::shared_ptr<const LoadedPatch> inner, Axis axis, std::vector<float> factors)
      : inner_(std::move(inner)), axis_(axis), factors_(std::move(factors)) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    Matrix factors = axis_ == Axis::kRows ? Matrix(rows.size(), 1) : Matrix(1, std::ssize(factors_));
    std::copy_n(factors_.begin() + (axis_ == Axis::kRows ? rows.begin : 0), factors.values.size(),
                factors.values.begin());
    Graph::Node sum = ggml_add(graph.context(), weights, inner_->delta(graph, rows, nullptr, 1));
    return graph.change(weights, ggml_mul(graph.context(), sum, graph.input(std::move(factors))), strength);
  }

  std::unique_ptr<Term> tuned_term(const Placement& placement, float strength) const override {
    std::unique_ptr<Term> inner = inner_->tuned_term(placement, 1);
    return inner ? std::make_unique<DoraTerm>(std::move(inner), placement, axis_, factors_, strength) : nullptr;
  }

 private:
  std::shared_ptr<const LoadedPatch> inner_;
  Axis axis_;
  std::vector<float> factors_;
};

// An additive patch, times a number.
class Multiple final : public LoadedPatch {
 public:
  Multiple(std::unique_ptr<LoadedPatch> inner, float factor) : inner_(std::move(inner)), factor_(factor) {}

  Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const override {
    return inner_->delta(graph, rows, weights, strength * factor_);
  }

  std::unique_ptr<Term> tuned_term(const Placement& placement, float strength) const override {
    return inner_->tuned_term(placement, strength * factor_);
  }

 private:
  std::unique_ptr<LoadedPatch> inner_;
  float factor_;
};

Patch multiple_of(Patch patch, float factor) {
  patch.load = [load = patch.load, factor](FactorLoader& loader, const ModuleShape& shape) {
    return std::make_unique<Multiple>(load(loader, shape), factor);
  };
  return patch;
}

// Takes the magnitude vector and finds its axis. The suffix decides first, and then the shape as it is stored: on a
// square weight the count says nothing, and [1, n, 1, 1] means rows to PEFT and channels to LyCORIS.
DoraMagnitude take_magnitude(Module& module, const Patch& inner) {
  if (const std::optional<Tensor> magnitudes = module.take("lora_magnitude_vector")) {
    return {*magnitudes, inner.is_embedding ? Axis::kChannels : Axis::kRows, 0};
  }
  if (const std::optional<Tensor> magnitudes = module.take("magnitude")) return {*magnitudes, Axis::kRows, 0};
  const Tensor magnitudes = module.require("dora_scale");
  const Axis axis = magnitudes.rows() == magnitudes.elements() ? Axis::kRows : Axis::kChannels;
  if (axis == Axis::kChannels && magnitudes.shape()[1] != magnitudes.elements()) throw module.shape_error();
  return {magnitudes, axis, std::numeric_limits<float>::epsilon()};
}

}  // namespace

void recognise_dora(Module& module, std::vector<Patch>& patches) {
  if (!module.has_any({"dora_scale", "lora_magnitude_vector", "magnitude"})) return;
  const auto inner = std::ranges::find_if(patches, [](const Patch& patch) { return patch.scaling.has_value(); });
  if (inner == patches.end())
    throw Error(code::kIncompleteAdapter, "a DoRA magnitude has no LoRA, LoHa or LoKr beside it");
  if (inner->expected.experts != 0) throw Error(code::kUnsupported, "DoRA on a stack of experts is not supported");

  // ai-toolkit, whose suffix is `magnitude`, leaves the scaling s out of V: it trains DoRA at scaling 1, plus (s − 1)
  // times the pair's product. Only where it flattens its names can s be other than 1.
  const bool is_ai_toolkit = module.has("magnitude") && module.name().find('.') == std::string::npos;
  const float scaling = inner->scaling.value_or(Scaling()).value;
  std::optional<Patch> rest;
  if (is_ai_toolkit && scaling != 1 && scaling != 0) {
    rest = multiple_of(*inner, (scaling - 1) / scaling);
    *inner = multiple_of(*inner, 1 / scaling);
  }

  const DoraMagnitude magnitude = take_magnitude(module, *inner);
  if (magnitude.axis == Axis::kChannels) inner->expected.channels = magnitude.vector.elements();
  if (magnitude.axis == Axis::kRows && magnitude.vector.elements() != inner->expected.rows) throw module.shape_error();
  inner->magnitude = magnitude;
  inner->algorithm = inner->algorithm == "LoRA" ? "DoRA" : inner->algorithm + "+DoRA";
  inner->footprint.reads = Footprint::Reads::kElement;
  if (rest) patches.push_back(std::move(*rest));
}

float dora_factor(float magnitude, double squares, float epsilon) {
  const double norm = std::sqrt(squares) + epsilon;
  // Squares that overflow would give a factor of zero, and so weights of zero. The encoder refuses what NaN gives.
  if (std::isinf(norm)) return NAN;
  return norm == 0 ? 1.0F : static_cast<float>(magnitude / norm);
}

std::unique_ptr<Term> whole_row_dora_term(std::shared_ptr<const Term> inner, const Placement& placement,
                                          const Matrix& magnitudes, float epsilon, float strength) {
  return std::make_unique<WholeRowDoraTerm>(std::move(inner), placement, magnitudes, epsilon, strength);
}

std::unique_ptr<LoadedPatch> with_dora(std::shared_ptr<const LoadedPatch> inner, Axis axis,
                                       std::vector<float> factors) {
  return std::make_unique<Dora>(std::move(inner), axis, std::move(factors));
}

}  // namespace lorabake
