#include "adapter/algorithms/factors.h"

#include <span>

#include "base/cancellation.h"
#include "base/limits.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

// The rows of `matrix` that a span holds, scaled.
Matrix pick_rows(const Matrix& matrix, const Span& span, float scaling) {
  Matrix result = Matrix::with_room(span.stored.size(), matrix.columns);
  for (int64_t i = span.stored.begin; i < span.stored.end; ++i) {
    if (i % 4096 == 0) cancellation_point();
    const float* from = matrix.row(span.source(i));
    result.values.insert(result.values.end(), from, from + matrix.columns);
    for (float& value : std::span(result.values).last(matrix.columns)) value *= scaling;
  }
  return result;
}

Matrix pick_columns(const Matrix& matrix, const Span& span) {
  Matrix result = Matrix::with_room(matrix.rows, span.stored.size());
  for (int64_t i = 0; i < result.rows; ++i) {
    cancellation_point();
    const float* from = matrix.row(i);
    if (!span.order) result.values.insert(result.values.end(), from + span.from, from + span.from + result.columns);
    for (int64_t j = span.stored.begin; j < span.stored.end && span.order; ++j)
      result.values.push_back(from[span.source(j)]);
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
