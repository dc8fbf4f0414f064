#include "adapter/algorithms/factors.h"

#include "base/limits.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

// The rows of `matrix` that a span holds, scaled.
Matrix pick_rows(const Matrix& matrix, const Span& span, float scaling) {
  Matrix result(span.stored.size(), matrix.columns);
  for (int64_t i = 0; i < result.rows; ++i) {
    const float* from = matrix.row(span.source(span.stored.begin + i));
    std::transform(from, from + matrix.columns, result.row(i), [scaling](float value) { return scaling * value; });
  }
  return result;
}

Matrix pick_columns(const Matrix& matrix, const Span& span) {
  Matrix result(matrix.rows, span.stored.size());
  for (int64_t i = 0; i < result.rows; ++i) {
    if (!span.order) std::copy_n(matrix.row(i) + span.from, result.columns, result.row(i));
    for (int64_t j = 0; j < result.columns && span.order; ++j)
      result.row(i)[j] = matrix.row(i)[span.source(span.stored.begin + j)];
  }
  return result;
}

bool takes_all(const Span& span, int64_t count) { return !span.order && span.from == 0 && span.stored.size() == count; }

LowRankPiece placed(const Placement& placement, Matrix left, Matrix right) {
  if (placement.transposed)
    return {placement.rows.stored, placement.columns.stored, right.transposed(), left.transposed()};
  return {placement.rows.stored, placement.columns.stored, std::move(left), std::move(right)};
}

// down'[p, (i, k)] = Σq core[p, (q, k)] · down[q, i]
Matrix absorb_core(const Matrix& core, const Matrix& down) {
  const int64_t kernel = core.columns / down.rows;
  const Matrix by_channel = down.transposed();
  Matrix result(core.rows, down.columns * kernel);
  Matrix slice(down.rows, kernel);
  for (int64_t p = 0; p < core.rows; ++p) {
    std::copy_n(core.row(p), core.columns, slice.values.begin());
    std::ranges::copy(multiply(by_channel, slice).values, result.row(p));
  }
  return result;
}

}  // namespace

Graph::Node Factors::product(Graph& graph, Range rows) const {
  return graph.product(graph.input(up.slice(rows)), graph.factor(down));
}

LowRankPiece Factors::fold(const Placement& placement, float scaling) const& {
  return placed(placement, pick_rows(up, placement.module_rows(), scaling),
                pick_columns(down, placement.module_columns()));
}

LowRankPiece Factors::fold(const Placement& placement, float scaling) && {
  if (takes_all(placement.module_rows(), up.rows)) {
    for (float& value : up.values) value *= scaling;
  } else {
    up = pick_rows(up, placement.module_rows(), scaling);
  }
  if (!takes_all(placement.module_columns(), down.columns)) down = pick_columns(down, placement.module_columns());
  return placed(placement, std::move(up), std::move(down));
}

int64_t FactorTensors::columns() const {
  const int64_t across = is_down_transposed ? down.rows() : down.columns();
  return core ? element_count({across, core->columns() / core->shape()[1]}) : across;
}

bool FactorTensors::is_consistent() const {
  if (up.shape().size() < 2 || down.shape().size() < 2) return false;
  // Any axes of `up` past the second are a 1×1 kernel.
  if (up.columns() != up.shape()[1]) return false;
  const int64_t inner = is_up_transposed ? up.rows() : up.columns();
  if (!core) return inner == rank();
  return core->shape().size() >= 2 && core->rows() == inner && core->shape()[1] == rank() &&
         down.columns() == down.shape()[1];
}

double FactorTensors::checked_expansion() const {
  limit::kRank.check(std::max(rank(), core ? core->rows() : 0), up.name());
  return core ? static_cast<double>(core->rows()) * static_cast<double>(columns()) : 0;
}

Factors FactorTensors::load(FactorLoader& loader) const {
  Factors factors = {loader.matrix(up), loader.matrix(down)};
  if (is_up_transposed) factors.up = factors.up.transposed();
  if (is_down_transposed) factors.down = factors.down.transposed();
  if (core) factors.down = absorb_core(loader.matrix(*core), factors.down);
  return factors;
}

FactorTensors take_factors(Module& module, std::string_view a, std::string_view b, std::string_view core) {
  FactorTensors tensors = {module.require(a), module.require(b), module.take(core)};
  tensors.is_up_transposed = tensors.core.has_value();
  if (!tensors.is_consistent()) throw module.shape_error();
  return tensors;
}

}  // namespace lorabake
