// How a tensor is cut up: into bands of rows, which are read and written at once and shared out among the threads, and
// those into tiles, which stay in the cache from the product to the encoder.
#pragma once

#include "adapter/term.h"
#include "base/types.h"

namespace lorabake {

// A tile as a codec sees it: rows of whole blocks.
struct CodecTile {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t first_index = 0;  // in the whole tensor
  int64_t row_stride = 0;   // from one row's first index to the next

  int64_t size() const { return rows * columns; }
  Range elements(int64_t row) const {
    return {first_index + row * row_stride, first_index + row * row_stride + columns};
  }
  // `data` is the tile's first block.
  void decode(const Type& type, const uint8_t* data, float* values) const;
};

class Tiling {
 public:
  // A codec tile's rows are multiples of `unit`. Where the matrix's rows are not, as when blocks straddle them, or
  // where the unit must stay in one piece, a tile takes whole rows and the codec tile is those elements reshaped.
  Tiling(int64_t rows, int64_t width, int64_t unit, bool is_unit_indivisible, double bits);

  int64_t tile_row_count() const { return divide_up(rows_, tile_rows_); }
  int64_t tile_rows_per_band() const { return tile_rows_per_band_; }
  int64_t tile_columns() const { return tile_columns_; }
  int64_t largest_tile() const { return tile_rows_ * tile_columns_; }
  // The matrix rows of some rows of tiles.
  Range rows(Range tile_rows) const { return tile_rows.scaled(tile_rows_).intersect({0, rows_}); }
  CodecTile codec_tile(const Tile& tile) const;

 private:
  int64_t rows_;
  int64_t width_;
  int64_t reshape_unit_ = 0;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t tile_rows_per_band_ = 1;
};

}  // namespace lorabake
