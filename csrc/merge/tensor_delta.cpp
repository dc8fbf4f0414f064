#include "merge/tensor_delta.h"

#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "adapter/algorithms/algorithms.h"
#include "base/cancellation.h"
#include "base/hooks.h"
#include "merge/dora_norms.h"
#include "quant/kernels/kernels.h"

namespace lorabake {
namespace {

// A band that cuts a group of rows must compute all of it. Past this size, computing the module once is cheaper.
constexpr int64_t kMaxBandedGroup = 64;

// A patch that reads the weights needs the sum of all earlier ones. Up to this many are added afresh each time, which
// takes no memory. With more, the sum is kept.
constexpr size_t kShortChain = 8;
constexpr int64_t kChunkWeights = 1 << 15;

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

// A band's weights, and the sum of its first `parts`, which each graph that reads them continues.
struct RunningSum {
  Range rows;
  Matrix weights;
  Matrix sum;
  size_t parts = 0;
};

// A patch's applications on one of the model's tensors.
struct Applications {
  size_t tensor;
  std::span<const AppliedPatch> patches;
};

// By order, the patches of a tensor, and those of other tensors whose results they read, directly or not.
std::map<size_t, std::vector<Applications>> needed_patches(const std::vector<Weights>& model, size_t own) {
  size_t horizon = 0;
  for (const AppliedPatch& applied : model[own].stored->patches) {
    if (applied.bound->spans_tensors) horizon = applied.bound->order;
  }
  std::map<size_t, std::vector<Applications>> needed;
  std::set<size_t> found = {own};
  for (std::vector<size_t> waiting = {own}; !waiting.empty();) {
    const size_t tensor = waiting.back();
    waiting.pop_back();
    for_each_patch(model[tensor].stored->patches, [&](std::span<const AppliedPatch> patches) {
      const BoundPatch& bound = *patches.front().bound;
      if (tensor != own && bound.order >= horizon) return;
      needed[bound.order].push_back({tensor, patches});
      if (!bound.spans_tensors || needed[bound.order].size() > 1) return;
      for (const Site& site : bound.sites) {
        if (found.insert(site.tensor).second) waiting.push_back(site.tensor);
      }
    });
  }
  return needed;
}

}  // namespace

bool BandDelta::reads_weights() const {
  return std::ranges::any_of(parts_, [](const Part& part) { return part.term->reads_weights(); });
}

void BandDelta::write(const Tile& delta, const float* weights, Matrix* by_adapter, size_t before) const {
  add_parts(0, delta, weights, by_adapter, before);
}

std::optional<Product> BandDelta::product(const Tile& tile) const {
  std::optional<Product> found;
  for (const Part& part : parts_) {
    if (!part.rows.overlaps(tile.rows)) continue;
    if (part.term->pieces() == nullptr || !find_product(*part.term->pieces(), tile, found)) return std::nullopt;
  }
  return found;
}

const Term* BandDelta::only_dora(Range rows) const {
  const auto reaches = [rows](const Part& part) { return part.rows.overlaps(rows); };
  if (std::ranges::count_if(parts_, reaches) != 1) return nullptr;
  const Part& part = *std::ranges::find_if(parts_, reaches);
  return part.rows.contains(rows) && part.term->inner() != nullptr ? part.term.get() : nullptr;
}

void BandDelta::add_parts(size_t first, const Tile& delta, const float* weights, Matrix* by_adapter,
                          size_t before) const {
  const auto add_scaled = kernels().add_scaled;
  std::vector<float> patched;
  std::vector<float> own;
  bool is_first = first == 0;
  for (const Part& part : std::span(parts_).subspan(first)) {
    if (part.bound->order >= before || !part.rows.overlaps(delta.rows)) continue;
    const float* current = weights;
    if (!is_first && part.term->reads_weights()) {
      patched.assign(weights, weights + delta.size());
      add_scaled(patched.data(), delta.values, 1, delta.size());
      current = patched.data();
    }
    if (by_adapter != nullptr) {
      if (std::exchange(is_first, false)) delta.clear();
      own.resize(delta.size());
      part.term->write(delta.over(own.data()), current);
      add_scaled(by_adapter->row(static_cast<int64_t>(part.bound->adapter)), own.data(), 1, delta.size());
      add_scaled(delta.values, own.data(), 1, delta.size());
    } else if (std::exchange(is_first, false)) {
      part.term->write(delta, current);
    } else {
      part.term->add(delta, current);
    }
  }
  if (is_first) delta.clear();
}

TensorDelta::TensorDelta(const std::vector<Weights>& model, Weights weights, Device* device)
    : TensorDelta(std::move(weights), device) {
  const ModelTensor& stored = *weights_.stored;
  if (stored.patches.empty()) return;
  const size_t own = stored.patches.front().bound->sites[stored.patches.front().site].tensor;
  // The tensors that share modules advance together, so that each patch is loaded once.
  std::map<size_t, TensorDelta> others;
  const auto delta_of = [&](size_t tensor) -> TensorDelta& {
    if (tensor == own) return *this;
    if (!others.contains(tensor)) others.emplace(tensor, TensorDelta(model[tensor], device));
    return others.at(tensor);
  };
  for (const auto& [order, applications] : needed_patches(model, own)) {
    const BoundPatch& bound = *applications.front().patches.front().bound;
    Loaded loaded;
    for (const Applications& each : applications) {  // this tensor's come first
      const RowReader read = [&](size_t tensor, Range rows) {
        if (tensor != each.tensor && !bound.spans_tensors) return Matrix();
        TensorDelta& delta = delta_of(tensor);
        if (delta.steps_.empty() || delta.steps_.back().applied.bound->order < bound.order) delta.sum_if_long();
        return delta.current(rows, bound.order);
      };
      TensorDelta& delta = delta_of(each.tensor);
      // Unless it spans them, a DoRA has norms of its own in each tensor.
      if (!loaded.patch || !bound.spans_tensors) loaded = delta.load(bound, read);
      delta.add_patch(each.patches, loaded, read);
    }
  }
  sum_.reset();
  summed_steps_ = 0;
}

// Replaces all steps so far by their sum, for reading, if many have come since the last time.
void TensorDelta::sum_if_long() {
  if (unsummed_patches_ < kShortChain) return;
  const Range all = {0, weights_.stored->rows()};
  Matrix sum(all.size(), weights_.stored->width);
  const int64_t chunk_rows = divide_up(kChunkWeights, sum.columns);
  for (int64_t begin = 0; begin < all.end; begin += chunk_rows) {
    cancellation_point();
    const Range rows = all.intersect({begin, begin + chunk_rows});
    band(rows).write({rows, {0, sum.columns}, sum.row(begin)}, weights_.values(rows).values.data());
  }
  sum_ = dense_term(all, {0, weights_.stored->width}, std::move(sum));
  summed_steps_ = steps_.size();
  unsummed_patches_ = 0;
}

bool TensorDelta::uses_graphs() const { return device_ != nullptr || hooks::forces_graph(); }

TensorDelta::Loaded TensorDelta::load(const BoundPatch& bound, const RowReader& read) {
  FactorLoader loader(hash_);
  const std::shared_ptr<LoadedPatch> patch = bound.patch.load(loader, bound.shape);
  const std::optional<DoraMagnitude>& magnitude = bound.patch.magnitude;
  if (!magnitude) return {patch, std::nullopt};
  Matrix magnitudes = loader.matrix(magnitude->vector, 1);
  if (!uses_graphs() && has_norms_in_rows(bound)) return {patch, std::move(magnitudes)};
  return {with_dora(patch, magnitude->axis, dora_factors({bound, *patch, false, read}, *magnitude, magnitudes)),
          std::nullopt};
}

void TensorDelta::add_patch(std::span<const AppliedPatch> patches, const Loaded& loaded, const RowReader& read) {
  const BoundPatch& bound = *patches.front().bound;
  const auto resident = device_ != nullptr ? std::make_shared<ResidentFactors>(*device_) : nullptr;
  const bool is_last_use = bound.sites.size() == 1 && patches.size() == 1 && !uses_graphs();
  for (const AppliedPatch& applied : patches) {
    hash_.add_float(applied.strength * (bound.patch.scaling ? bound.patch.scaling->value : 1));
    const Placement& placement = applied.placement();
    if (loaded.magnitudes && bound.patch.magnitude) {
      const std::shared_ptr<const Term> inner = loaded.patch->tuned_term(placement, 1);
      steps_.push_back(
          {applied, nullptr, nullptr,
           whole_row_dora_term(inner, placement, *loaded.magnitudes, bound.patch.magnitude->epsilon, applied.strength),
           inner});
      needs_whole_rows_ = true;
      continue;
    }
    std::optional<std::vector<LowRankPiece>> pieces = is_last_use
                                                          ? loaded.patch->take_low_rank(placement, applied.strength)
                                                          : loaded.patch->low_rank(placement, applied.strength);
    Step step = {applied, nullptr, nullptr, nullptr, nullptr, pieces.has_value()};
    if (pieces) {
      for (const LowRankPiece& piece : *pieces) profile_.add(bound.adapter, piece);
    }
    if (!uses_graphs())
      step.term = pieces ? low_rank_term(std::move(*pieces)) : loaded.patch->tuned_term(placement, applied.strength);
    if (!step.term && is_computed_whole(applied)) {
      step.term = PlacedGraph{bound, *loaded.patch, reads_weights(bound), read, resident.get()}.evaluate(
          placement, applied.strength);
    }
    step.probed = step.term;
    if (!step.term) {
      step.loaded = loaded.patch;
      step.resident = resident;
    }
    steps_.push_back(std::move(step));
  }
  ++unsummed_patches_;
}

bool TensorDelta::touches(Range rows) const {
  return std::ranges::any_of(steps_,
                             [rows](const Step& step) { return step.applied.placement().rows.stored.overlaps(rows); });
}

// For each step, the rows of its change that are needed. A rotation reads whole groups of rows, and so needs more of
// the steps before it. In a short chain those are computed again when it asks.
std::vector<Range> TensorDelta::rows_to_compute(Range rows, size_t before) const {
  std::vector<Range> needed(steps_.size(), rows);
  const auto reads_groups = [&](const Step& step) {
    const BoundPatch& bound = *step.applied.bound;
    return !step.term && bound.order < before && reads_weights(bound) && bound.patch.footprint.row_group > 1;
  };
  if (std::cmp_less_equal(std::ranges::count_if(steps_, reads_groups), kShortChain / 2)) return needed;
  for (size_t i = steps_.size(); i-- > summed_steps_;) {
    needed[i] = rows;
    const Span& span = steps_[i].applied.placement().rows;
    if (!reads_groups(steps_[i]) || span.order || !span.stored.overlaps(rows)) continue;
    const Range groups = span.clipped(rows).sources().aligned(steps_[i].applied.bound->patch.footprint.row_group);
    const int64_t shift = span.stored.begin - span.from;
    const Range read = span.stored.intersect({groups.begin + shift, groups.end + shift});
    rows = {std::min(rows.begin, read.begin), std::max(rows.end, read.end)};
  }
  return needed;
}

BandDelta TensorDelta::band(Range rows, size_t before) const {
  BandDelta result;
  if (sum_)
    result.parts_.push_back({steps_[summed_steps_ - 1].applied.bound.get(), {0, weights_.stored->rows()}, sum_});
  const std::vector<Range> needed = rows_to_compute(rows, before);
  RunningSum last;
  const auto continued = [&](Range known, Range wanted, size_t order) {
    if (last.rows.empty()) last = {known, weights_.values(known), Matrix(known.size(), weights_.stored->width)};
    const int64_t first = wanted.begin - last.rows.begin;
    result.add_parts(last.parts, {last.rows, {0, last.sum.columns}, last.sum.values.data()}, last.weights.values.data(),
                     nullptr, order);
    while (last.parts < result.parts_.size() && result.parts_[last.parts].bound->order < order) ++last.parts;
    Matrix values(wanted.size(), last.sum.columns);
    std::copy_n(last.weights.row(first), values.values.size(), values.values.data());
    kernels().add_scaled(values.values.data(), last.sum.row(first), 1, std::ssize(values.values));
    return values;
  };
  for (size_t i = summed_steps_; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    const BoundPatch& bound = *step.applied.bound;
    const Placement& placement = step.applied.placement();
    if (bound.order >= before || !placement.rows.stored.overlaps(needed[i])) continue;
    std::shared_ptr<const Term> term = step.term;
    if (!term) {
      // In these rows, the earlier patches' terms are already there.
      const Range known = needed[i == summed_steps_ ? i : i - 1];
      const RowReader read = [&](size_t tensor, Range wanted) {
        if (tensor != bound.sites[step.applied.site].tensor) return Matrix();
        if (!known.contains(wanted)) return current(wanted, bound.order);
        return result.parts_.size() < kShortChain ? current(wanted, result, bound.order)
                                                  : continued(known, wanted, bound.order);
      };
      term = PlacedGraph{bound, *step.loaded, reads_weights(bound), read, step.resident.get()}.evaluate(
          placement.clipped(needed[i]), step.applied.strength);
    }
    result.parts_.push_back({&bound, placement.rows.stored, std::move(term)});
  }
  return result;
}

std::vector<const PackedPiece*> TensorDelta::pieces(bool are_inner) const {
  std::vector<const PackedPiece*> pieces;
  for (const Step& step : steps_) {
    const Term* term = step.term && are_inner ? step.term->inner() : step.term.get();
    if (term == nullptr || term->pieces() == nullptr) return {};
    for (const PackedPiece& piece : *term->pieces()) pieces.push_back(&piece);
  }
  return pieces;
}

Matrix TensorDelta::current(Range rows, const BandDelta& band, size_t before) const {
  Matrix values = weights_.values(rows);
  if (band.parts_.empty()) return values;
  Matrix delta(values.rows, values.columns);
  band.write({rows, {0, values.columns}, delta.values.data()}, values.values.data(), nullptr, before);
  values.add(delta, 1);
  return values;
}

Matrix TensorDelta::by_adapter(Range rows) const {
  const BandDelta terms = band(rows);
  const Matrix weights = terms.reads_weights() ? weights_.values(rows) : Matrix();
  Matrix sum(rows.size(), weights_.stored->width);
  Matrix parts(static_cast<int64_t>(*weights_.stored->adapters().rbegin()) + 1, std::ssize(sum.values));
  terms.write({rows, {0, sum.columns}, sum.values.data()}, weights.values.data(), &parts);
  return parts;
}

// The squares in each of the step's rows, judged by one panel of its columns on weights of zero.
std::vector<double> TensorDelta::probe_columns(const Step& step) const {
  constexpr int64_t kRowsAtOnce = 64;
  const Range rows = step.applied.placement().rows.stored;
  const Range all = step.applied.placement().columns.stored;
  const Range columns = Range{all.begin, all.begin + 1}.aligned(kPanelColumns).intersect({0, all.end});
  const double factor = static_cast<double>(all.size()) / static_cast<double>(columns.intersect(all).size());
  const Matrix zeros(kRowsAtOnce, columns.size());
  std::vector<double> squares;
  for (int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range some = rows.intersect({first, first + kRowsAtOnce});
    Matrix change = zeros;
    step.probed->add({some, columns, change.values.data()}, zeros.values.data());
    for (int64_t row = 0; row < some.size(); ++row)
      squares.push_back(factor * kernels().dot(change.row(row), change.row(row), change.columns));
  }
  return squares;
}

// The same, judged by a few whole rows. Zeros unless they are all of like size.
std::vector<double> TensorDelta::probe_rows(const Step& step) const {
  constexpr int64_t kRows = 8;
  constexpr double kMostRatio = 1000;
  const Range rows = step.applied.placement().rows.stored;
  std::vector<double> squares;
  for (int64_t i = 0; i < kRows; ++i) {
    const int64_t row = rows.begin + (2 * i + 1) * rows.size() / (2 * kRows);
    const Matrix parts = by_adapter({row, row + 1});
    const float* own = parts.row(static_cast<int64_t>(step.applied.bound->adapter));
    squares.push_back(kernels().dot(own, own, parts.columns));
  }
  const auto [least, most] = std::ranges::minmax(squares);
  const double mean = std::accumulate(squares.begin(), squares.end(), 0.0) / kRows;
  squares.assign(rows.size(), most < kMostRatio * least ? mean : 0);
  return squares;
}

// Adds a step to the profile from a part of its change. False if that part cannot speak for the rest.
bool TensorDelta::estimate_profile(const Step& step, size_t adapter_count) const {
  const BoundPatch& bound = *step.applied.bound;
  const Range rows = step.applied.placement().rows.stored;
  if (step.is_low_rank || rows.empty()) return true;
  // A stored difference has no structure that ties one row to another.
  if (!bound.patch.full_shape.empty() && !bound.patch.replaces) return false;
  // A probe of rows computes every adapter's change, so one for each of many would take quadratic time.
  if (!step.term && adapter_count > kShortChain) return false;
  const std::vector<double> squares = step.term ? probe_columns(step) : probe_rows(step);
  for (int64_t row = 0; row < rows.size(); ++row) profile_.add(bound.adapter, rows.begin + row, squares[row]);
  return is_spread_out(squares);
}

void TensorDelta::complete_profile() const {
  const ModelTensor& stored = *weights_.stored;
  const std::set<size_t> adapters = stored.adapters();
  if (std::ranges::all_of(steps_, [&](const Step& step) { return estimate_profile(step, adapters.size()); })) return;
  profile_ = ChangeProfile(stored.rows(), stored.width);
  const int64_t rows_at_once = divide_up(kChunkWeights, stored.width);
  for (int64_t first = 0; first < stored.rows(); first += rows_at_once) {
    cancellation_point();
    const Range rows = {first, std::min(first + rows_at_once, stored.rows())};
    if (!touches(rows)) continue;
    Matrix parts = by_adapter(rows);
    for (const size_t adapter : adapters)
      profile_.add(adapter, Tile{rows, {0, stored.width}, parts.row(static_cast<int64_t>(adapter))});
  }
}

Picks TensorDelta::pick(const std::vector<Range>& runs, const std::vector<size_t>& evenly_spaced,
                        double most_growth) const {
  if (steps_.empty() || evenly_spaced.size() == runs.size()) return Picks::alike(evenly_spaced, runs.size());
  if (!std::exchange(is_profiled_, true)) complete_profile();
  return profile_.pick(runs, evenly_spaced, most_growth);
}

RowSample TensorDelta::sample(int64_t run_count) const {
  constexpr double kMostGrowth = 8;
  constexpr int64_t kMinRunWeights = 1024;
  const ModelTensor& stored = *weights_.stored;
  const int64_t run_rows = divide_up(kMinRunWeights, stored.width);
  std::vector<Range> touched;
  for (int64_t row = 0; row < stored.rows(); row += run_rows) {
    const Range run = {row, std::min(row + run_rows, stored.rows())};
    if (touches(run)) touched.push_back(run);
  }

  const int64_t count = std::min<int64_t>(run_count, std::ssize(touched));
  std::vector<size_t> evenly_spaced;
  for (int64_t i = 0; i < count; ++i) {
    // The offset within each share varies, or every run would come from the same place of an attention head.
    const Range share = {i * std::ssize(touched) / count, (i + 1) * std::ssize(touched) / count};
    evenly_spaced.push_back(share.begin + i * 37 % share.size());
  }
  const Picks picks = pick(touched, evenly_spaced, kMostGrowth);
  RowSample result;
  result.is_even = picks.is_even;
  int64_t rows = 0;
  for (const auto [run, factor] : picks.picks) {
    rows += result.runs.emplace_back(touched[run]).size();
    result.factors.push_back(factor);
  }
  result.weights = result.delta = Matrix(rows, stored.width);
  rows = 0;
  for (const Range run : result.runs) {
    std::ranges::copy(weights_.values(run).values, result.weights.row(rows));
    band(run).write({run, {0, stored.width}, result.delta.row(rows)}, result.weights.row(rows));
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
