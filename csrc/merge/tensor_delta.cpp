#include "merge/tensor_delta.h"

#include <map>
#include <utility>

#include "adapter/algorithms/algorithms.h"
#include "base/hooks.h"
#include "merge/dora_norms.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

// A band that cuts a group of rows must compute all of it. Past this size, computing the module once is cheaper.
constexpr int64_t kMaxBandedGroup = 64;

bool reads_weights(const BoundPatch& bound) { return bound.patch.footprint.reads != Footprint::Reads::kNothing; }

bool is_computed_whole(const AppliedPatch& applied) {
  const BoundPatch& bound = *applied.bound;
  const bool has_large_groups = bound.patch.footprint.row_group > kMaxBandedGroup && reads_weights(bound);
  return applied.placement().transposed || has_large_groups || (bound.spans_tensors && !bound.patch.magnitude);
}

// The applications of each patch in turn.
template <class Visit>
void for_each_patch(const std::vector<AppliedPatch>& patches, Visit visit) {
  for (auto first = patches.begin(); first != patches.end();) {
    const auto last =
        std::find_if(first, patches.end(), [&](const AppliedPatch& next) { return next.bound != first->bound; });
    visit(std::span(first, last));
    first = last;
  }
}

}  // namespace

bool BandDelta::reads_weights() const {
  return std::ranges::any_of(parts_, [](const Part& part) { return part.term->reads_weights(); });
}

void BandDelta::add_to(const Tile& delta, const float* weights, Matrix* by_adapter, size_t before) const {
  const auto add_scaled = kernels().add_scaled;
  std::vector<float> patched;
  bool is_first = true;
  for (const Part& part : parts_) {
    if (part.bound->order >= before || !part.rows.overlaps(delta.rows)) continue;
    const float* current = weights;
    if (!std::exchange(is_first, false) && part.term->reads_weights()) {
      patched.assign(weights, weights + delta.size());
      add_scaled(patched.data(), delta.values, 1, delta.size());
      current = patched.data();
    }
    if (by_adapter != nullptr)
      part.term->add(delta.over(by_adapter->row(static_cast<int64_t>(part.bound->adapter))), current);
    part.term->add(delta, current);
  }
}

TensorDelta::TensorDelta(const std::vector<Weights>& model, Weights weights, Device* device, size_t before)
    : weights_(std::move(weights)), device_(device) {
  for_each_patch(weights_.stored->patches, [&](std::span<const AppliedPatch> patches) {
    if (patches.front().bound->order < before) add_patch(model, patches);
  });
}

void TensorDelta::add_patch(const std::vector<Weights>& model, std::span<const AppliedPatch> patches) {
  const BoundPatch& bound = *patches.front().bound;
  std::map<size_t, TensorDelta> others;
  const RowReader read = [&](size_t tensor, Range rows) {
    if (model[tensor].stored == weights_.stored) return current(rows, bound.order);
    if (!bound.spans_tensors) return Matrix();
    return others.try_emplace(tensor, model, model[tensor], device_, bound.order)
        .first->second.current(rows, bound.order);
  };

  FactorLoader loader(hash_);
  std::shared_ptr<const LoadedPatch> loaded = bound.patch.load(loader, bound.shape);
  if (const std::optional<DoraMagnitude>& magnitude = bound.patch.magnitude) {
    const Matrix magnitudes = loader.matrix(magnitude->vector, 1);
    loaded = with_dora(loaded, magnitude->axis, dora_factors({bound, *loaded, false, read}, *magnitude, magnitudes));
  }
  for (const AppliedPatch& applied : patches) {
    hash_.add_float(applied.strength * (bound.patch.scaling ? bound.patch.scaling->value : 1));
    const bool uses_graph = device_ != nullptr || hooks::forces_graph();
    Step step = {applied, nullptr, uses_graph ? nullptr : loaded->tuned_term(applied.placement(), applied.strength)};
    if (!step.term && is_computed_whole(applied)) {
      step.term = PlacedGraph{bound, *loaded, reads_weights(bound), read, device_}.evaluate(applied.placement(),
                                                                                            applied.strength);
    }
    if (!step.term) step.loaded = loaded;
    steps_.push_back(std::move(step));
  }
}

bool TensorDelta::touches(Range rows) const {
  return std::ranges::any_of(steps_,
                             [rows](const Step& step) { return step.applied.placement().rows.stored.overlaps(rows); });
}

BandDelta TensorDelta::band(Range rows, size_t before) const {
  BandDelta result;
  for (const Step& step : steps_) {
    const BoundPatch& bound = *step.applied.bound;
    const Placement& placement = step.applied.placement();
    if (bound.order >= before || !placement.rows.stored.overlaps(rows)) continue;
    std::shared_ptr<const Term> term = step.term;
    if (!term) {
      // Within the band, the earlier patches' terms are already there.
      const RowReader read = [&](size_t tensor, Range wanted) {
        if (tensor != bound.sites[step.applied.site].tensor) return Matrix();
        return rows.contains(wanted) ? current(wanted, result, bound.order) : current(wanted, bound.order);
      };
      term = PlacedGraph{bound, *step.loaded, reads_weights(bound), read, device_}.evaluate(placement.clipped(rows),
                                                                                            step.applied.strength);
    }
    result.parts_.push_back({&bound, placement.rows.stored, std::move(term)});
  }
  return result;
}

Matrix TensorDelta::current(Range rows, const BandDelta& band, size_t before) const {
  Matrix values = weights_.values(rows);
  if (band.parts_.empty()) return values;
  Matrix delta(values.rows, values.columns);
  band.add_to({rows, {0, values.columns}, delta.values.data()}, values.values.data(), nullptr, before);
  values.add(delta, 1);
  return values;
}

RowSample TensorDelta::sample(int64_t run_count) const {
  constexpr int64_t kMinRunWeights = 1024;
  const ModelTensor& stored = *weights_.stored;
  const int64_t run_rows = divide_up(kMinRunWeights, stored.width);
  std::vector<Range> touched;
  for (int64_t row = 0; row < stored.rows(); row += run_rows) {
    const Range run = {row, std::min(row + run_rows, stored.rows())};
    if (touches(run)) touched.push_back(run);
  }

  RowSample result;
  const int64_t count = std::min(run_count, std::ssize(touched));
  int64_t rows = 0;
  for (int64_t i = 0; i < count; ++i) {
    // The offset within each share varies, or every run would come from the same place of an attention head.
    const Range share = {i * std::ssize(touched) / count, (i + 1) * std::ssize(touched) / count};
    rows += result.runs.emplace_back(touched[share.begin + i * 37 % share.size()]).size();
  }
  result.weights = result.delta = Matrix(rows, stored.width);
  rows = 0;
  for (const Range run : result.runs) {
    std::ranges::copy(weights_.values(run).values, result.weights.row(rows));
    band(run).add_to({run, {0, stored.width}, result.delta.row(rows)}, result.weights.row(rows));
    rows += run.size();
  }
  return result;
}

bool reads_across_bands(const ModelTensor& stored) {
  return std::ranges::any_of(stored.patches, [](const AppliedPatch& applied) {
    const Footprint::Reads reads = applied.bound->patch.footprint.reads;
    return reads == Footprint::Reads::kRowGroup || (reads == Footprint::Reads::kRow && applied.bound->sites.size() > 1);
  });
}

std::vector<LowRankPiece> low_rank_pieces(const ModelTensor& stored) {
  std::vector<LowRankPiece> pieces;
  Hash unused;
  FactorLoader loader(unused);
  for_each_patch(stored.patches, [&](std::span<const AppliedPatch> patches) {
    const BoundPatch& bound = *patches.front().bound;
    const std::unique_ptr<LoadedPatch> loaded = bound.patch.load(loader, bound.shape);
    for (const AppliedPatch& applied : patches) {
      auto own = bound.patch.magnitude ? std::nullopt : loaded->low_rank(applied.placement(), applied.strength);
      if (!own) {
        throw Error(code::kUnsupported, "the change to ", stored.tensor.name(), " (", bound.patch.algorithm,
                    ") is not a low-rank pair");
      }
      std::ranges::move(*own, std::back_inserter(pieces));
    }
  });
  return pieces;
}

}  // namespace lorabake
