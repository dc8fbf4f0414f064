// One patch's change to one stored tensor, ready to be added to any tile of it.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "adapter/matrix.h"
#include "base/range.h"

namespace lorabake {

// A rectangle of a stored tensor, as contiguous f32. Its first column is a multiple of kPanelColumns.
struct Tile {
  Range rows;
  Range columns;
  float* values = nullptr;

  int64_t size() const { return rows.size() * columns.size(); }
  int64_t offset(int64_t row, int64_t column) const {
    return (row - rows.begin) * columns.size() + column - columns.begin;
  }
  float* at(int64_t row, int64_t column) const { return values + offset(row, column); }
  void clear() const { std::fill_n(values, size(), 0.0F); }
  Tile over(float* other_values) const { return {rows, columns, other_values}; }
};

class PackedPiece;

class Term {
 public:
  Term() = default;
  Term(const Term&) = delete;
  Term& operator=(const Term&) = delete;
  virtual ~Term() = default;

  // Adds the change to the tile. If the term reads `weights`, they are the same rectangle after all earlier patches.
  virtual void add(const Tile& delta, const float* weights) const = 0;
  // The same for a tile that holds nothing yet.
  virtual void write(const Tile& delta, const float* weights) const;
  virtual bool reads_weights() const { return false; }
  // The products whose sum the change is, or null if it has another form.
  virtual const std::vector<PackedPiece>* pieces() const { return nullptr; }

 protected:
  // An `add` for terms that have their own `write`.
  void add_written(const Tile& delta, const float* weights) const;
};

// up · down, at these rows and columns of the stored tensor.
struct LowRankPiece {
  Range rows;
  Range columns;
  Matrix up;
  Matrix down;
};

std::unique_ptr<Term> low_rank_term(std::vector<LowRankPiece> pieces);
// Two pieces at the same place, multiplied weight by weight.
std::unique_ptr<Term> hadamard_term(LowRankPiece first, LowRankPiece second);
// Values that are already there, such as a graph's.
std::unique_ptr<Term> dense_term(Range rows, Range columns, Matrix values);

}  // namespace lorabake
