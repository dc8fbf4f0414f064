// One patch's change to one stored tensor, ready to be added to any tile of it.
#pragma once

#include <memory>
#include <vector>

#include "adapter/packed_piece.h"

namespace lorabake {

// A row's change is `inner` times that of another term, plus `weights` times the row itself.
struct RowGains {
  float inner;
  float weights;
};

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
  // For another form that gains by 16-bit integers (integer_term.h): the change in those. Otherwise null.
  virtual std::unique_ptr<Term> in_integers() const { return nullptr; }
  // Of a DoRA that finds its norms in whole rows: the term that it wraps, and a row's gains, given its Σ (weight +
  // inner change)². Otherwise null.
  virtual const Term* inner() const { return nullptr; }
  virtual RowGains gains(int64_t /*row*/, double /*squares*/) const { return {1, 0}; }

 protected:
  // An `add` for terms that have their own `write`.
  void add_written(const Tile& delta, const float* weights) const;
};

std::unique_ptr<Term> low_rank_term(std::vector<LowRankPiece> pieces);
// Values that are already there, such as a graph's.
std::unique_ptr<Term> dense_term(Range rows, Range columns, Matrix values);

}  // namespace lorabake
