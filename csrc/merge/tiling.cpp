#include "merge/tiling.h"

#include <numeric>
#include "quant/codec.h"

namespace lorabake {
namespace {

// One row for each lane of the widest codec, and one K-quant block across: 16 KiB of f32.
constexpr int64_t kTileRows = 16;
constexpr int64_t kTileColumns = 256;
// A band stays in the second-level cache between its read and its write.
constexpr double kBandBits = 8 * 512 * 1024;
constexpr int64_t kMaxBandWeights = 1 << 20;

}  // namespace

void CodecTile::decode(const Type& type, const uint8_t* data, float* values) const {
  if (const Codec* codec = find_codec(type)) {
    codec->decode(data, type.bytes(row_stride), values, rows, columns);
    return;
  }
  for (int64_t row = 0; row < rows; ++row)
    lorabake::decode(type, data + row * type.bytes(row_stride), values + row * columns, columns);
}

Tiling::Tiling(int64_t rows, int64_t width, int64_t unit, bool is_unit_indivisible, double bits)
    : rows_(rows), width_(width), tile_rows_(kTileRows), tile_columns_(std::min(width, kTileColumns)) {
  if (is_unit_indivisible || width % unit != 0 || width < kPanelColumns) {
    const int64_t aligned_rows = unit / std::gcd(unit, width);
    const int64_t min_weights = kTileRows * std::max(unit, kTileColumns);
    reshape_unit_ = unit;
    tile_rows_ = divide_up(min_weights, aligned_rows * width) * aligned_rows;
    tile_columns_ = width;
  }
  const int64_t band_weights = std::min(kMaxBandWeights, static_cast<int64_t>(kBandBits / bits));
  tile_rows_per_band_ = std::max<int64_t>(1, band_weights / (tile_rows_ * width));
}

CodecTile Tiling::codec_tile(const Tile& tile) const {
  const int64_t first = tile.rows.begin * width_ + tile.columns.begin;
  if (reshape_unit_ == 0) return {tile.rows.size(), tile.columns.size(), first, width_};
  const int64_t columns = reshape_unit_ == 1 ? tile.size() : reshape_unit_;
  return {tile.size() / columns, columns, first, columns};
}

}  // namespace lorabake
