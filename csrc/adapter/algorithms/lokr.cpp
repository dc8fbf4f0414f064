// LoKr: D = s · (w1 ⊗ w2), that is D[a·o2 + c, b·i2 + d] = s · w1[a, b] · w2[c, d].
// A convolution's kernel belongs to w2 and runs fastest, so flattening it into w2's columns keeps the formula.

#include <variant>

#include "adapter/algorithms/algorithms.h"
#include "adapter/algorithms/factors.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

struct KroneckerFactors {
  Matrix outer;
  Matrix inner;
};

// For placements that leave the columns as they are.
class KroneckerTerm final : public Term {
 public:
  KroneckerTerm(std::shared_ptr<const KroneckerFactors> factors, Span rows, int64_t columns, float scaling)
      : factors_(std::move(factors)), rows_(std::move(rows)), columns_{0, columns}, scaling_(scaling) {}

  void add(const Tile& delta, const float* /*weights*/) const override {
    const auto& [outer, inner] = *factors_;
    const auto add_scaled = kernels().add_scaled;
    const Range rows = rows_.stored.intersect(delta.rows);
    const Range columns = columns_.intersect(delta.columns);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* outer_row = outer.row(rows_.source(row) / inner.rows);
      const float* inner_row = inner.row(rows_.source(row) % inner.rows);
      for (int64_t b = columns.begin / inner.columns; b * inner.columns < columns.end; ++b) {
        const Range part = columns.intersect(Range{b, b + 1}.scaled(inner.columns));
        add_scaled(delta.at(row, part.begin), inner_row + (part.begin - b * inner.columns), scaling_ * outer_row[b],
                   part.size());
      }
    }
  }

 private:
  std::shared_ptr<const KroneckerFactors> factors_;
  Span rows_;
  Range columns_;
  float scaling_;
};

class Lokr final : public LoadedPatch {
 public:
  Lokr(KroneckerFactors factors, float scaling)
      : factors_(std::make_shared<const KroneckerFactors>(std::move(factors))), scaling_(scaling) {}

  // Row by row: a column of w1's row, times w2's row.
  Graph::Node delta(Graph& graph, Range rows, Graph::Node /*weights*/, float strength) const override {
    const auto& [outer, inner] = *factors_;
    Matrix outer_rows(rows.size(), outer.columns);
    Matrix inner_rows(rows.size(), inner.columns);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::copy_n(outer.row(row / inner.rows), outer.columns, outer_rows.row(row - rows.begin));
      std::copy_n(inner.row(row % inner.rows), inner.columns, inner_rows.row(row - rows.begin));
    }
    ggml_context* context = graph.context();
    Graph::Node left = graph.input(std::move(outer_rows));
    Graph::Node right = graph.input(std::move(inner_rows));
    Graph::Node products = graph.product(ggml_reshape_3d(context, left, 1, outer.columns, rows.size()),
                                         ggml_reshape_3d(context, right, inner.columns, 1, rows.size()));
    return graph.scaled(ggml_reshape_2d(context, products, outer.columns * inner.columns, rows.size()),
                        strength * scaling_);
  }

  std::unique_ptr<Term> tuned_term(const Placement& placement, float strength) const override {
    const int64_t columns = factors_->outer.columns * factors_->inner.columns;
    if (placement.transposed || !placement.columns.is_identity(columns)) return nullptr;
    return std::make_unique<KroneckerTerm>(factors_, placement.rows, columns, strength * scaling_);
  }

 private:
  std::shared_ptr<const KroneckerFactors> factors_;
  float scaling_;
};

// w1 or w2: stored whole, or as a product.
class StoredFactor {
 public:
  StoredFactor(Module& module, std::string_view whole, std::string_view a, std::string_view b, std::string_view core)
      : stored_(module.has_any({a, b}) ? Stored(take_factors(module, a, b, core)) : Stored(module.require(whole))) {}

  int64_t rows() const {
    return std::visit([](const auto& stored) { return stored.rows(); }, stored_);
  }
  int64_t columns() const {
    return std::visit([](const auto& stored) { return stored.columns(); }, stored_);
  }

  std::optional<int64_t> rank() const {
    const auto* product = std::get_if<FactorTensors>(&stored_);
    return product == nullptr ? std::nullopt : std::optional(product->rank());
  }

  double checked_expansion() const {
    const auto* product = std::get_if<FactorTensors>(&stored_);
    return product == nullptr ? 0 : product->checked_expansion() + static_cast<double>(rows()) * columns();
  }

  Matrix load(FactorLoader& loader) const {
    if (const auto* whole = std::get_if<Tensor>(&stored_)) return loader.matrix(*whole);
    const Factors factors = std::get<FactorTensors>(stored_).load(loader);
    return multiply(factors.up, factors.down);
  }

 private:
  using Stored = std::variant<Tensor, FactorTensors>;
  Stored stored_;
};

}  // namespace

void recognise_lokr(Module& module, std::vector<Patch>& patches) {
  if (!module.has_any({"lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"})) return;
  const StoredFactor outer(module, "lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_t1");
  const StoredFactor inner(module, "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2");

  Patch& patch = patches.emplace_back();
  patch.algorithm = "LoKr";
  patch.expected = {.rows = element_count({outer.rows(), inner.rows()}),
                    .columns = element_count({outer.columns(), inner.columns()})};
  patch.rank = inner.rank() ? inner.rank() : outer.rank();
  patch.expanded_values = outer.checked_expansion() + inner.checked_expansion();
  patch.scaling = module.take_scaling(patch.rank);
  patch.load = [=, scaling = patch.scaling->value](FactorLoader& loader, const ModuleShape&) {
    return std::make_unique<Lokr>(KroneckerFactors{outer.load(loader), inner.load(loader)}, scaling);
  };
}

}  // namespace lorabake
