#include "merge/measured_rows.h"

#include "base/cancellation.h"

namespace lorabake {
namespace {

// The statistics look at this many weights, or at one in kMaxSampleStride if that is more.
constexpr int64_t kSampleWeights = 1 << 18;
constexpr int64_t kMaxSampleStride = 32;

}  // namespace

MeasuredRows::MeasuredRows(const TensorDelta& delta, const Tiling& tiling, Scope scope, size_t adapter_count)
    : is_changed_(tiling.tile_row_count()), factors_(tiling.tile_row_count()), unchanged_statistics_(adapter_count) {
  // The indices of a sample of so many rows of tiles.
  const auto evenly_spaced = [&](int64_t all) {
    const int64_t wanted = divide_up(kSampleWeights, tiling.rows({0, 1}).size() * delta.weights().stored->width);
    const int64_t count =
        scope == Scope::kAllWhole ? all : std::min(all, std::max({wanted, all / kMaxSampleStride, int64_t{4}}));
    std::vector<size_t> indices(count);
    for (int64_t i = 0; i < count; ++i) indices[i] = (2 * i + 1) * all / (2 * count);
    return indices;
  };
  std::vector<int64_t> changed;
  std::vector<Range> changed_rows;
  std::vector<Range> unchanged_rows;
  for (int64_t row = 0; row < tiling.tile_row_count(); ++row) {
    const Range rows = tiling.rows({row, row + 1});
    is_changed_[row] = scope != Scope::kTouched || delta.touches(rows);
    (is_changed_[row] ? changed_rows : unchanged_rows).push_back(rows);
    if (is_changed_[row]) changed.push_back(row);
  }
  const Picks measured = delta.pick(changed_rows, evenly_spaced(std::ssize(changed)), kMaxSampleStride);
  for (const auto [run, factor] : measured.picks) factors_[changed[run]] = factor;
  const Picks others = Picks::alike(evenly_spaced(std::ssize(unchanged_rows)), unchanged_rows.size());
  for (const auto [run, factor] : others.picks) {
    cancellation_point();
    Statistics own(adapter_count);
    own.add_unchanged(delta.weights().values(unchanged_rows[run]));
    unchanged_statistics_.add(own, factor);
  }
}

}  // namespace lorabake
