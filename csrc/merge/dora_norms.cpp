#include "merge/dora_norms.h"

#include "adapter/algorithms/algorithms.h"
#include "base/cancellation.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

constexpr int64_t kNormChunkWeights = 1 << 15;
constexpr int64_t kChunkRows = 16;        // one for each lane of the widest codec
constexpr int64_t kWidestTile = 1 << 15;  // each thread holds three tiles of 16 rows

// Adds the squares of a rectangle of stored weights to the sums of the module's rows, or of its columns.
void add_squares(const Tile& values, const Placement& placement, Axis axis, std::vector<double>& sums) {
  const Range columns = placement.columns.stored;
  const bool is_by_row = (axis == Axis::kRows) != placement.transposed;
  std::vector<float> column_sums(is_by_row ? 0 : columns.size());
  for (int64_t row = values.rows.begin; row < values.rows.end; ++row) {
    const float* run = values.at(row, columns.begin);
    if (is_by_row) {
      sums[placement.rows.source(row)] += kernels().dot(run, run, columns.size());
    } else {
      kernels().add_multiplied(column_sums.data(), run, run, columns.size());
    }
  }
  for (int64_t i = 0; i < std::ssize(column_sums); ++i)
    sums[placement.columns.source(columns.begin + i)] += column_sums[i];
}

void add_site(const PlacedGraph& inner, const Site& site, Axis axis, std::vector<double>& sums) {
  const Placement& placement = site.placement;
  const int64_t chunk_rows = divide_up(kNormChunkWeights, kChunkRows * placement.width) * kChunkRows;
  std::unique_ptr<Term> term;
  for (int64_t begin = placement.rows.stored.begin; begin < placement.rows.stored.end; begin += chunk_rows) {
    cancellation_point();
    const Range rows = placement.rows.stored.intersect({begin, begin + chunk_rows});
    Matrix values = inner.read(site.tensor, rows);
    if (values.rows == 0) return;
    if (!term) term = inner.loaded.tuned_term(placement, 1);
    if (!term) term = inner.evaluate(placement, 1);
    const Tile tile = {rows, {0, values.columns}, values.values.data()};
    term->add(tile, nullptr);
    add_squares(tile, placement, axis, sums);
  }
}

}  // namespace

bool has_norms_in_rows(const BoundPatch& bound) {
  return bound.patch.magnitude && bound.patch.magnitude->axis == Axis::kRows &&
         std::ranges::all_of(bound.sites, [&](const Site& site) {
           const Placement& placement = site.placement;
           return !placement.transposed && placement.columns.is_identity(bound.shape.columns) &&
                  placement.width <= kWidestTile;
         });
}

std::vector<float> dora_factors(const PlacedGraph& inner, const DoraMagnitude& magnitude, const Matrix& magnitudes) {
  const ModuleShape& shape = inner.bound.shape;
  std::vector<double> sums(magnitude.axis == Axis::kRows ? shape.rows : shape.columns);
  for (const Site& site : inner.bound.sites) add_site(inner, site, magnitude.axis, sums);

  // An input channel of a convolution is a kernel's worth of columns.
  const size_t shared = sums.size() / magnitudes.values.size();
  std::vector<float> factors(sums.size());
  for (size_t i = 0; i < magnitudes.values.size(); ++i) {
    double squares = 0;
    for (size_t k = 0; k < shared; ++k) squares += sums[i * shared + k];
    std::fill_n(&factors[i * shared], shared, dora_factor(magnitudes.values[i], squares, magnitude.epsilon));
  }
  return factors;
}

}  // namespace lorabake
