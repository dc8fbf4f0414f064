// Low-rank changes in 16-bit integers, of which a processor multiplies up to twice as many in the same time.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "adapter/term.h"

namespace lorabake {

// Pieces at one place, joined into one product.
class IntegerPiece {
 public:
  using Group = std::vector<const PackedPiece*>;

  // With an error of at most a thousandth of their sum. Nothing if it could be greater, or if this processor would gain
  // nothing.
  static std::optional<IntegerPiece> of(const Group& group);

  Range rows() const { return rows_; }
  Range columns() const { return columns_; }
  IntegerProduct product_at(int64_t row, int64_t column) const;

 private:
  explicit IntegerPiece(const Group& group);
  bool is_accurate(const Group& group) const;

  Range rows_;
  Range columns_;
  int64_t pairs_;
  std::vector<float> row_units_;
  std::vector<float> panel_units_;
  std::vector<int32_t> left_;
  std::vector<PanelRow<int32_t>> panels_;
};

class IntegerTerm final : public Term {
 public:
  // The sum of the pieces, if those at each place make an IntegerPiece; or null.
  static std::unique_ptr<IntegerTerm> of(const std::vector<const PackedPiece*>& pieces);

  void add(const Tile& delta, const float* weights) const override;
  void write(const Tile& delta, const float* weights) const override;
  // The change in the tile's rectangle, if it is one product there.
  std::optional<IntegerProduct> product(const Tile& tile) const;

 private:
  std::vector<IntegerPiece> pieces_;
};

}  // namespace lorabake
