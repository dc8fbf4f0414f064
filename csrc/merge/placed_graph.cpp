#include "merge/placed_graph.h"

#include <cfloat>
#include <cmath>

#include "base/cancellation.h"
#include "device/device.h"

namespace lorabake {
namespace {

// Bounds the memory of one graph.
constexpr int64_t kGraphChunkWeights = 1 << 19;
// Fewer are not worth a transfer, and may all be so small by chance that a sound device fails its check.
constexpr int64_t kMinDeviceWeights = 32;

// The runs of stored rows that hold any of these rows of the module.
std::vector<Range> stored_runs(const Placement& placement, Range module_rows) {
  const Span& span = placement.module_rows();
  if (!span.order) {
    const Range held = span.sources().intersect(module_rows);
    if (held.empty()) return {};
    const int64_t begin = span.stored.begin + held.begin - span.from;
    return {placement.transposed ? placement.rows.stored : Range{begin, begin + held.size()}};
  }
  std::vector<Range> runs;
  for (int64_t i = span.stored.begin; i < span.stored.end; ++i) {
    if (!module_rows.contains(span.source(i))) continue;
    if (placement.transposed) return {placement.rows.stored};
    if (runs.empty() || runs.back().end != i) runs.push_back({i, i});
    ++runs.back().end;
  }
  return runs;
}

Matrix gather(const PlacedGraph& placed, Range module_rows) {
  Matrix result(module_rows.size(), placed.bound.shape.columns);
  for (const Site& site : placed.bound.sites) {
    for (const Range run : stored_runs(site.placement, module_rows)) {
      const Matrix stored = placed.read(site.tensor, run);
      if (stored.rows == 0) continue;
      site.placement.clipped(run).for_each_weight(
          module_rows, [&](int64_t row, int64_t column, int64_t out, int64_t in) {
            result.row(out - module_rows.begin)[in] = stored.row(row - run.begin)[column] - site.placement.added;
          });
    }
  }
  return result;
}

// The graph of one chunk of the module's rows.
class ChunkGraph {
 public:
  ChunkGraph(const PlacedGraph& placed, Range rows, float strength)
      : placed_(placed),
        rows_(rows),
        strength_(strength),
        weights_(placed.reads_weights ? gather(placed, rows) : Matrix()) {}

  // It uses up the weights.
  Matrix compute_on_cpu() {
    Graph graph;
    return graph.compute(build(graph, std::move(weights_)));
  }

  // Nothing if the device has no memory for it.
  std::optional<Matrix> compute_on_device() {
    Device& device = placed_.resident->device();
    Graph graph(placed_.resident);
    Graph::Node result = build(graph, weights_);
    const GraphKind kind = kind_of(graph.context());
    std::optional<Matrix> delta = graph.compute_on_device(result);
    if (!delta || !device.spot_checks().is_due(kind)) return delta;

    Comparison sums;
    sums.weights = squares(weights_) * std::max(1.0, double{strength_} * strength_);
    sums.allowance = static_cast<double>(delta->values.size()) * FLT_MIN * FLT_MIN;  // a GPU may flush less to zero
    Matrix expected = compute_on_cpu();
    sums.change = squares(expected);
    if (!std::isfinite(sums.change + sums.weights)) return expected;  // for the encoder to name the cause
    expected.add(*delta, -1);
    sums.difference = squares(expected);
    sums.check(device.name(), placed_.bound.patch.algorithm);
    if (sums.change > 0) device.spot_checks().record_pass(kind);  // zeros show nothing
    return delta;
  }

 private:
  static double squares(const Matrix& matrix) {
    double sum = 0;
    for (const double value : matrix.values) sum += value * value;
    return sum;
  }

  Graph::Node build(Graph& graph, Matrix weights) const {
    return placed_.loaded.delta(graph, rows_, placed_.reads_weights ? graph.input(std::move(weights)) : nullptr,
                                strength_);
  }

  const PlacedGraph& placed_;
  Range rows_;
  float strength_;
  Matrix weights_;
};

// The change to a chunk of the module's rows. What does not fit the device is cut in half, and left to the CPU when it
// cannot be.
Matrix compute(const PlacedGraph& placed, Range chunk, float strength) {
  const int64_t weights = chunk.size() * placed.bound.shape.columns;
  if (placed.resident != nullptr && weights >= kMinDeviceWeights) {
    Device* device = &placed.resident->device();
    const int64_t group = placed.bound.patch.footprint.row_group;
    const int64_t middle = chunk.begin + chunk.size() / group / 2 * group;
    const auto should_split = [&] { return middle > chunk.begin && device->should_split(weights); };
    if (!should_split()) {
      if (std::optional<Matrix> delta = ChunkGraph(placed, chunk, strength).compute_on_device()) {
        device->count(weights, true);
        return std::move(*delta);
      }
      device->record_out_of_memory(weights);
    }
    if (should_split()) {
      Matrix delta = compute(placed, {chunk.begin, middle}, strength);
      const Matrix rest = compute(placed, {middle, chunk.end}, strength);
      delta.values.insert(delta.values.end(), rest.values.begin(), rest.values.end());
      delta.rows += rest.rows;
      return delta;
    }
    device->count(weights, false);
  }
  return ChunkGraph(placed, chunk, strength).compute_on_cpu();
}

}  // namespace

std::unique_ptr<Term> PlacedGraph::evaluate(const Placement& placement, float strength) const {
  const Range rows = placement.rows.stored;
  const Range columns = placement.columns.stored;
  const int64_t group = bound.patch.footprint.row_group;
  const Range needed = placement.module_rows().sources().aligned(group);
  const int64_t chunk_rows = divide_up(divide_up(kGraphChunkWeights, bound.shape.columns), group) * group;

  Matrix result(rows.size(), columns.size());
  for (int64_t begin = needed.begin; begin < needed.end; begin += chunk_rows) {
    const Range chunk = needed.intersect({begin, begin + chunk_rows});
    if (stored_runs(placement, chunk).empty()) continue;
    cancellation_point();
    const Matrix delta = compute(*this, chunk, strength);
    placement.for_each_weight(chunk, [&](int64_t row, int64_t column, int64_t out, int64_t in) {
      result.row(row - rows.begin)[column - columns.begin] = delta.row(out - chunk.begin)[in];
    });
  }
  return dense_term(rows, columns, std::move(result));
}

}  // namespace lorabake
