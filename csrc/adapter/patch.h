// One change to one parameter, in the module's own coordinates.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "adapter/graph.h"
#include "adapter/module.h"
#include "adapter/term.h"
#include "base/hash.h"
#include "layout/placement.h"

namespace lorabake {

// A patch with its factors in memory.
class LoadedPatch {
 public:
  LoadedPatch() = default;
  LoadedPatch(const LoadedPatch&) = delete;
  LoadedPatch& operator=(const LoadedPatch&) = delete;
  virtual ~LoadedPatch() = default;

  // Builds the change to some rows, which are whole groups of the patch's footprint. This graph defines the algorithm.
  // `weights` holds those rows, and is null unless the footprint reads them.
  virtual Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const = 0;
  // The change in stored coordinates as products of two factors, if it has that form.
  virtual std::optional<std::vector<LowRankPiece>> low_rank(const Placement& /*placement*/, float /*strength*/) const {
    return std::nullopt;
  }
  // The same, for a caller that will ask nothing more, so that the factors need not be copied.
  virtual std::optional<std::vector<LowRankPiece>> take_low_rank(const Placement& placement, float strength) {
    return low_rank(placement, strength);
  }
  // The same change by the tuned kernels, or null if only the graph computes it.
  virtual std::unique_ptr<Term> tuned_term(const Placement& placement, float strength) const;
};

// Reads an adapter's tensors, refuses NaN and infinity, and keeps a hash of them: of large ones, an eighth.
class FactorLoader {
 public:
  explicit FactorLoader(Hash& hash) : hash_(hash) {}

  Matrix matrix(const Tensor& tensor) { return matrix(tensor, tensor.rows()); }
  Matrix matrix(const Tensor& tensor, int64_t rows);
  // Hashes only the start of a tensor that is as large as the weight, and so is read band by band.
  void hash_prefix(const Tensor& tensor);

  static Matrix read_rows(const Tensor& tensor, Range rows, int64_t columns, Hash* hash = nullptr);

 private:
  Hash& hash_;
};

// Which weights a patch must read to change one of them.
struct Footprint {
  enum class Reads : uint8_t { kNothing, kElement, kRow, kRowGroup };
  Reads reads = Reads::kNothing;
  int64_t row_group = 1;
};

// What a patch's tensors say of the parameter's shape. Zero: any size.
struct ExpectedShape {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t channels = 0;
  int64_t experts = 0;
  int64_t column_unit = 1;  // the columns are a multiple of this
  int64_t min_rows = 0;

  bool fits(const ModuleShape& shape) const;
  std::string describe() const;
};

enum class Parameter : uint8_t { kWeight, kBias, kModulation, kNamed };
enum class Axis : uint8_t { kRows, kChannels };

// DoRA's magnitude vector: the trained norm of each row, or of each input channel.
struct DoraMagnitude {
  Tensor vector;
  Axis axis = Axis::kRows;
  float epsilon = 0;  // what the trainer adds to the norm
};

// Made from names and shapes alone. The factors are read by `load`, when the tensor's turn comes.
struct Patch {
  std::string algorithm;
  Parameter parameter = Parameter::kWeight;
  ExpectedShape expected;
  Footprint footprint;
  std::function<std::unique_ptr<LoadedPatch>(FactorLoader&, const ModuleShape&)> load;

  std::optional<int64_t> rank;
  std::optional<Scaling> scaling;
  std::optional<DoraMagnitude> magnitude;
  int64_t stored_values = 0;   // in all the module's tensors
  double expanded_values = 0;  // what `load` multiplies them out to; the count may not fit an integer
  Shape full_shape;            // of a patch that holds a value for every weight
  bool is_embedding = false;
  bool replaces = false;
  bool may_grow = false;     // the adapter itself asks for a larger weight
  bool is_optional = false;  // applies only if the model has the parameter
  std::string warning;
};

}  // namespace lorabake
