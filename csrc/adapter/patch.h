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
class Operator {
 public:
  Operator() = default;
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;
  virtual ~Operator() = default;

  // The definition: the change to some rows, which are whole groups of the patch's footprint. `weights` holds those
  // rows, and is null unless the footprint reads them.
  virtual Graph::Node delta(Graph& graph, Range rows, Graph::Node weights, float strength) const = 0;
  // The change in stored coordinates as products of two factors, if it has that form.
  virtual std::optional<std::vector<LowRankPiece>> low_rank(const Placement& /*placement*/, float /*strength*/) const {
    return std::nullopt;
  }
  // A faster way to the same change, or null.
  virtual std::unique_ptr<Term> tuned(const Placement& placement, float strength) const;
};

// Reads an adapter's tensors, refuses NaN and infinity, and keeps a hash of all that it has read.
class Loader {
 public:
  explicit Loader(Hash& hash) : hash_(hash) {}

  Matrix matrix(const Tensor& tensor) { return matrix(tensor, tensor.rows()); }
  Matrix matrix(const Tensor& tensor, int64_t rows);
  // For a tensor as large as the weight, which is read band by band instead: its start stands for it.
  void note(const Tensor& tensor);

  static Matrix read_rows(const Tensor& tensor, Range rows, int64_t columns);

 private:
  Hash& hash_;
};

// What of the weights a patch must see to change one of them.
struct Footprint {
  enum class Reads : uint8_t { kNothing, kThatWeight, kItsRow, kItsGroup };
  Reads reads = Reads::kNothing;
  int64_t row_group = 1;
};

// What a patch's tensors say of the parameter's shape. Zero: nothing.
struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t channels = 0;
  int64_t experts = 0;
  int64_t column_unit = 1;  // the columns are a multiple of this
  int64_t least_rows = 0;

  bool fits(const ModuleShape& shape) const;
  std::string describe() const;
};

enum class Parameter : uint8_t { kWeight, kBias, kModulation, kNamed };
enum class Axis : uint8_t { kRows, kChannels };

// DoRA's trained length of each row, or of each input channel.
struct Magnitude {
  Tensor lengths;
  Axis axis = Axis::kRows;
  float epsilon = 0;  // what the trainer adds to the norm
};

// Made from names and shapes alone. The factors are read by `load`, when the tensor's turn comes.
struct Patch {
  std::string algorithm;
  Parameter parameter = Parameter::kWeight;
  Extent extent;
  Footprint footprint;
  std::function<std::unique_ptr<Operator>(Loader&, const ModuleShape&)> load;

  std::optional<int64_t> rank;
  std::optional<Scale> scale;
  std::optional<Magnitude> magnitude;
  int64_t stored_values = 0;   // in all the module's tensors
  double expanded_values = 0;  // what `load` multiplies them out to; the count may not fit an integer
  Shape full_shape;            // of a patch that holds a value for every weight
  bool is_embedding = false;
  bool replaces = false;
  bool may_grow = false;     // the adapter itself asks for a larger weight
  bool is_optional = false;  // applies only if the model has the parameter
  std::string warning;
};

// Every patch that the module holds. Throws if its tensors make none, or if any is left over.
std::vector<Patch> recognise(Module& module);

}  // namespace lorabake
