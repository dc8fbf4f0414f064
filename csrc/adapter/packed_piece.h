// A product of two factors, and its layout for the kernels.
#pragma once

#include <optional>
#include <vector>

#include "adapter/matrix.h"
#include "adapter/tile.h"
#include "quant/kernels/kernels.h"

namespace lorabake {

// up · down, at these rows and columns of the stored tensor.
struct LowRankPiece {
  Range rows;
  Range columns;
  Matrix up;
  Matrix down;
};

// One row of a panel. Aligned, so that no vector load crosses a cache line.
template <class Word>
struct alignas(64) PanelRow {
  Word values[kPanelColumns];
};

class PackedPiece {
 public:
  explicit PackedPiece(LowRankPiece piece);

  Range rows() const { return rows_; }
  // From the start of a panel.
  Range columns() const { return columns_; }
  int64_t rank() const { return up_.columns; }
  bool is_empty() const { return rows_.empty() || columns_.empty() || rank() == 0; }
  // From this row on, and from the panel that holds this column.
  Product product_at(int64_t row, int64_t column) const;
  // The same change, over all the columns of a tensor of this width.
  LowRankPiece unpacked(int64_t width) const;

 private:
  Range rows_;
  Range columns_;
  Matrix up_;
  std::vector<PanelRow<float>> panels_;
};

// The rest is for any kind of piece with `rows`, `columns` and `product_at`.

template <class Piece>
bool reaches(const Piece& piece, const Tile& tile) {
  return piece.rows().overlaps(tile.rows) && piece.columns().overlaps(tile.columns);
}

template <class Piece>
bool covers(const Piece& piece, const Tile& tile) {
  return piece.rows().contains(tile.rows) && piece.columns().contains(tile.columns);
}

// Takes the product of the piece that covers the tile. False if that leaves something out, or if one was `found`
// before.
template <class Piece, class AnyProduct>
bool find_product(const std::vector<Piece>& pieces, const Tile& tile, std::optional<AnyProduct>& found) {
  for (const Piece& piece : pieces) {
    if (!reaches(piece, tile)) continue;
    if (found || !covers(piece, tile)) return false;
    found = piece.product_at(tile.rows.begin, tile.columns.begin);
  }
  return true;
}

// Combines the piece with the tile where they meet. kReplace also clears the rest of the tile.
template <class Piece, class Kernel>
void multiply(const Piece& piece, Kernel kernel, Combine combine, const Tile& tile) {
  if (combine == Combine::kReplace && !covers(piece, tile)) tile.clear();
  if (!reaches(piece, tile)) return;
  const Range rows = piece.rows().intersect(tile.rows);
  const Range columns = piece.columns().intersect(tile.columns);
  kernel(piece.product_at(rows.begin, columns.begin), combine, tile.at(rows.begin, columns.begin), tile.columns.size(),
         rows.size(), columns.size());
}

// Adds the pieces to the tile, or with kReplace puts their sum in it.
template <class Piece, class Kernel>
void sum_up(const std::vector<Piece>& pieces, Kernel kernel, Combine combine, const Tile& tile) {
  for (const Piece& piece : pieces) {
    if (!reaches(piece, tile)) continue;
    multiply(piece, kernel, combine, tile);
    combine = Combine::kAdd;
  }
  if (combine == Combine::kReplace) tile.clear();
}

}  // namespace lorabake
