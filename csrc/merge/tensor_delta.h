// The first stage: the sum of all patches on one stored tensor, in f32, tile by tile.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "merge/change_profile.h"
#include "merge/placed_graph.h"
#include "merge/weights.h"

namespace lorabake {

inline constexpr size_t kAllPatches = std::numeric_limits<size_t>::max();

// The terms that reach one band of rows, in order. It belongs to the thread that made it.
class BandDelta {
 public:
  bool reads_weights() const;
  // Fills the tile with the change. `weights` is the same rectangle of the base, if a term reads it. With `by_adapter`,
  // each adapter's own change is added to the row of its index as well.
  void write(const Tile& delta, const float* weights, Matrix* by_adapter = nullptr, size_t before = kAllPatches) const;
  // The change in the tile's rectangle, if it is one product there.
  std::optional<Product> product(const Tile& tile) const;
  // The term of these rows, if it is the only one and has an `inner` term; or null.
  const Term* only_dora(Range rows) const;

 private:
  friend class TensorDelta;

  struct Part {
    const BoundPatch* bound;
    Range rows;
    std::shared_ptr<const Term> term;
  };

  // The same from part `first` on, for a tile that holds the sum of the parts before that one.
  void add_parts(size_t first, const Tile& delta, const float* weights, Matrix* by_adapter, size_t before) const;

  std::vector<Part> parts_;
};

// Some rows of a tensor, taken where it changes.
struct RowSample {
  std::vector<Range> runs;
  std::vector<double> factors;  // how many of the touched runs each stands for
  bool is_even = true;          // as in Picks
  Matrix weights;
  Matrix delta;
};

// One tensor's change. Making one reads the factors and does any pass that needs the whole module. It is then shared
// by all threads. Both take time in proportion to the number of patches.
class TensorDelta {
 public:
  // `model` has the weights of every tensor, since a module may span several.
  // With a device, every change comes from its graph there.
  TensorDelta(const std::vector<Weights>& model, Weights weights, Device* device = nullptr);

  const Weights& weights() const { return weights_; }
  // Of the patches' factors and strengths, whatever their names.
  uint64_t content_hash() const { return hash_.value(); }
  // If so, a band's terms must be given tiles that are as wide as the tensor.
  bool needs_whole_rows() const { return needs_whole_rows_; }
  bool touches(Range rows) const;
  BandDelta band(Range rows, size_t before = kAllPatches) const;
  // The products whose sum the whole change is. None if it has another form, or if a device computes it.
  std::vector<const PackedPiece*> pieces() const { return pieces(false); }
  // The same for the `inner` terms, if all have one.
  std::vector<const PackedPiece*> inner_pieces() const { return pieces(true); }
  // The whole change, if one term has it; or null.
  const Term* only_term() const { return steps_.size() == 1 ? steps_.front().term.get() : nullptr; }
  // The weights with the patches applied, not yet rounded.
  Matrix current(Range rows, size_t before = kAllPatches) const { return current(rows, band(rows, before), before); }
  // About `run_count` runs, or several times as many where the change is uneven.
  RowSample sample(int64_t run_count) const;
  // As ChangeProfile::pick. It may compute the whole change, if that is uneven and not a product of two factors.
  // This and `sample` are for the thread that prepares the job.
  Picks pick(const std::vector<Range>& runs, const std::vector<size_t>& evenly_spaced, double most_growth) const;

 private:
  struct Step {
    AppliedPatch applied;
    std::shared_ptr<const LoadedPatch> loaded;
    std::shared_ptr<ResidentFactors> resident;  // those of `loaded`, if there is a device
    std::shared_ptr<const Term> term;           // null: its graph is run for each band
    std::shared_ptr<const Term> probed;         // the term, or what stands in for it on a part of a row
    bool is_low_rank = false;
  };

  struct Loaded {
    std::shared_ptr<LoadedPatch> patch;
    std::optional<Matrix> magnitudes;  // of a DoRA that is still to be put around it, row by row
  };

  // Without patches.
  TensorDelta(Weights weights, Device* device)
      : weights_(std::move(weights)), device_(device), profile_(weights_.stored->rows(), weights_.stored->width) {}

  bool uses_graphs() const;
  std::vector<const PackedPiece*> pieces(bool are_inner) const;
  Loaded load(const BoundPatch& bound, const RowReader& read);
  void add_patch(std::span<const AppliedPatch> patches, const Loaded& loaded, const RowReader& read);
  void sum_if_long();
  std::vector<Range> rows_to_compute(Range rows, size_t before) const;
  Matrix current(Range rows, const BandDelta& band, size_t before) const;
  void complete_profile() const;
  bool estimate_profile(const Step& step, size_t adapter_count) const;
  std::vector<double> probe_columns(const Step& step) const;
  std::vector<double> probe_rows(const Step& step) const;
  // Each adapter's own change to the rows, as one row of the result.
  Matrix by_adapter(Range rows) const;

  Weights weights_;
  Device* device_;
  std::vector<Step> steps_;
  Hash hash_;
  bool needs_whole_rows_ = false;
  // Only while it is being made: the change of the first `summed_steps_`, whole, for the passes that read the weights.
  std::shared_ptr<const Term> sum_;
  size_t summed_steps_ = 0;
  size_t unsummed_patches_ = 0;
  mutable ChangeProfile profile_;  // of the low-rank steps, until the first sample completes it
  mutable bool is_profiled_ = false;
};

// Whether some band's change depends on weights outside the band, which must then not be overwritten yet.
bool reads_across_bands(const ModelTensor& stored);

// A tensor's change as products of factors. Throws, naming the algorithm, if it has no such form.
std::vector<LowRankPiece> low_rank_pieces(const ModelTensor& stored);

}  // namespace lorabake
