// Where in a tensor each adapter's change lies, so that a sample of rows can go there.
#pragma once

#include <map>
#include <vector>

#include "adapter/term.h"

namespace lorabake {

// A sample of a list of runs of rows. Σ factor · x over the picks estimates Σ x over all the runs.
struct Picks {
  struct Pick {
    size_t run;
    double factor;
  };

  std::vector<Pick> picks;  // in order
  bool is_even = true;      // no small part of the runs holds most of an adapter's change

  // These of `run_count` runs, which all count alike.
  static Picks alike(const std::vector<size_t>& chosen, size_t run_count);
};

// The sum of the change's squares in each row and each column, for each adapter. Estimates will do: they decide how
// precise a sample's figures are, and do not bias them.
class ChangeProfile {
 public:
  ChangeProfile(int64_t rows, int64_t width) : rows_(rows), width_(width) {}

  // From a random projection of the columns, at about the cost of reading the factors.
  void add(size_t adapter, const LowRankPiece& piece);
  // Whole rows of the change.
  void add(size_t adapter, const Tile& change);
  void add(size_t adapter, int64_t row, double squares) { sums(adapter).rows[row] += squares; }

  // The `evenly_spaced` runs, if they hold their due part of every adapter's change. Otherwise a sample in which a
  // run's chance grows with its part of the change. It is up to `most_growth` times larger where few columns change.
  Picks pick(const std::vector<Range>& runs, const std::vector<size_t>& evenly_spaced, double most_growth) const;

 private:
  struct Sums {
    std::vector<double> rows;
    std::vector<float> columns;
  };

  Sums& sums(size_t adapter);

  int64_t rows_;
  int64_t width_;
  std::map<size_t, Sums> adapters_;
};

// Whether these sums of squares are not all zero, and no small part of them holds most of the total.
bool is_spread_out(const std::vector<double>& squares);

}  // namespace lorabake
