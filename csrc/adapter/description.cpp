#include "adapter/description.h"

#include <cmath>

#include "adapter/patch.h"

namespace lorabake {
namespace {

// From a few runs of rows. Under DoRA, it is that of the additive patch inside.
std::optional<double> change_rms(const Patch& patch) {
  constexpr int64_t kRuns = 4;
  constexpr int64_t kRunRows = 16;
  if (patch.footprint.reads != Footprint::Reads::kNothing && !patch.magnitude) return std::nullopt;
  const Extent& extent = patch.extent;
  const ModuleShape shape({extent.rows, extent.columns}, false);
  Hash unused;
  Loader loader(unused);
  const std::unique_ptr<Operator> loaded = patch.load(loader, shape);

  double squares = 0;
  size_t count = 0;
  for (int64_t row = 0; row < extent.rows; row += std::max(kRunRows, extent.rows / kRuns)) {
    const Range rows = Range{row, std::min(row + kRunRows, extent.rows)}.aligned(patch.footprint.row_group);
    Graph graph;
    const Matrix delta = graph.compute(loaded->delta(graph, rows, nullptr, 1));
    for (const double value : delta.values) squares += value * value;
    count += delta.values.size();
  }
  return std::sqrt(squares / static_cast<double>(count));
}

}  // namespace

std::vector<ModuleInfo> describe(const AdapterData& adapter, bool measure) {
  std::vector<ModuleInfo> result;
  for (Module& module : group_into_modules(adapter)) {
    ModuleInfo& info = result.emplace_back();
    info.module = module.name();
    info.keys = module.keys();
    try {
      const std::vector<Patch> patches = recognise(module);
      const Patch& main = patches.front();
      if (measure) info.change_rms = change_rms(main);
      info.algorithm = main.algorithm;
      info.rank = main.rank;
      if (main.scale) {
        info.scale = main.scale->value;
        info.scale_source = main.scale->source;
      }
    } catch (const Error& error) {
      info.problem = error.what();
    }
  }
  return result;
}

}  // namespace lorabake
