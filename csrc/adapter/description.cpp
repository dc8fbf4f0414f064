#include "adapter/description.h"

#include <cmath>

#include "adapter/algorithms/algorithms.h"
#include "adapter/patch.h"
#include "base/cancellation.h"

namespace lorabake {
namespace {

constexpr int64_t kRuns = 4;
constexpr int64_t kRunRows = 16;

// Whole groups of the patch's footprint.
Range run_from(int64_t row, const Patch& patch) {
  const int64_t first = row / patch.footprint.row_group * patch.footprint.row_group;
  return Range{first, std::min(first + kRunRows, patch.expected.rows)}.aligned(patch.footprint.row_group);
}

// Without a model, nothing else bounds the matrix that thin factors stand for.
bool is_cheap_to_measure(const Patch& patch) {
  constexpr double kMaxValues = 48 << 20;
  constexpr double kMaxValuesPerStored = 512;
  constexpr double kCopiesInGraph = 3;
  const int64_t rows = run_from(0, patch).size();
  const double values = patch.expanded_values + kCopiesInGraph * rows * patch.expected.columns;
  return values <= std::min(kMaxValues, kMaxValuesPerStored * patch.stored_values);
}

// From a few runs of rows. Under DoRA, it is that of the additive patch inside.
std::optional<double> change_rms(const Patch& patch) {
  if (patch.footprint.reads != Footprint::Reads::kNothing && !patch.magnitude) return std::nullopt;
  if (!is_cheap_to_measure(patch)) return std::nullopt;
  const ExpectedShape& expected = patch.expected;
  const ModuleShape shape({expected.rows, expected.columns}, false);
  Hash unused;
  FactorLoader loader(unused);
  const std::unique_ptr<LoadedPatch> loaded = patch.load(loader, shape);

  double squares = 0;
  size_t count = 0;
  for (int64_t row = 0; row < expected.rows; row += std::max(kRunRows, expected.rows / kRuns)) {
    Graph graph;
    const Matrix delta = graph.compute(loaded->delta(graph, run_from(row, patch), nullptr, 1));
    for (const double value : delta.values) squares += value * value;
    count += delta.values.size();
  }
  return std::sqrt(squares / static_cast<double>(count));
}

}  // namespace

std::vector<ModuleInfo> describe(const AdapterData& adapter, bool measure) {
  std::vector<ModuleInfo> result;
  for (Module& module : group_into_modules(adapter)) {
    cancellation_point();
    ModuleInfo& info = result.emplace_back();
    info.module = module.name();
    info.keys = module.keys();
    try {
      const std::vector<Patch> patches = recognise(module);
      const Patch& main = patches.front();
      if (measure) info.change_rms = change_rms(main);
      info.algorithm = main.algorithm;
      info.rank = main.rank;
      if (main.scaling) {
        info.scaling = main.scaling->value;
        info.scaling_source = main.scaling->source;
      }
    } catch (const Error& error) {
      info.problem = error.what();
    }
  }
  return result;
}

}  // namespace lorabake
