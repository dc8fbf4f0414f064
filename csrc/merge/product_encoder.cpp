#include "merge/product_encoder.h"

#include "merge/scale_bias.h"

namespace lorabake {
namespace {

// The longer the rows of a strip, the better they stream from memory, but its right-hand factor must stay in the
// second-level cache.
int64_t tiles_in_a_strip(const std::vector<const PackedPiece*>& pieces, int64_t tile_columns) {
  constexpr int64_t kFactorValues = 1 << 17;
  int64_t rank = 0;
  for (const PackedPiece* piece : pieces) rank += piece->rows().overlaps(pieces.front()->rows()) ? piece->rank() : 0;
  return rank == 0 ? 1 : divide_up(kFactorValues, rank * tile_columns);
}

void point_to(const Product& product, EncodeArgs& args) { args.product = &product; }
void point_to(const IntegerProduct& product, EncodeArgs& args) { args.integer_product = &product; }

// Multiplies each row of a product by its `inner` gain. It then points into the result.
std::vector<float> scale_rows(Product& product, const std::vector<RowGains>& gains) {
  std::vector<float> left(gains.size() * product.rank + kFactorPadding);
  for (int64_t i = 0; i < std::ssize(gains) * product.rank; ++i)
    left[i] = gains[i / product.rank].inner * product.left[i];
  product.left = left.data();
  return left;
}

std::vector<float> scale_rows(IntegerProduct& product, const std::vector<RowGains>& gains) {
  std::vector<float> units(gains.size());
  for (size_t row = 0; row < gains.size(); ++row) units[row] = gains[row].inner * product.row_units[row];
  product.row_units = units.data();
  return units;
}

}  // namespace

ProductEncoder::ProductEncoder(const TensorDelta& delta, const Encoder& encoder, const Tiling& tiling)
    : encoder_(encoder), tiling_(tiling), is_dora_(encoder.takes_growth() && !delta.inner_pieces().empty()) {
  const std::vector<const PackedPiece*> pieces = is_dora_ ? delta.inner_pieces() : delta.pieces();
  if (encoder.allows_integers()) in_integers_ = IntegerTerm::of(pieces);
  if (const Term* only = delta.only_term(); only != nullptr && encoder.allows_integers())
    other_in_integers_ = only->in_integers();
  strip_columns_ = tiles_in_a_strip(pieces, tiling.tile_columns()) * tiling.tile_columns();
}

std::optional<bool> ProductEncoder::encode(const BandDelta& delta, const Tile& strip, uint8_t* data,
                                           const uint8_t* source) const {
  const CodecTile tile = tiling_.codec_tile(strip);
  if (!encoder_.takes_products() || tile.columns != strip.columns.size()) return std::nullopt;
  const Term* dora = is_dora_ ? delta.only_dora(strip.rows) : nullptr;
  if (encoder_.takes_growth() && dora == nullptr) return std::nullopt;
  const EncodeArgs args = encoder_.args_for(tile, data, source);
  if (in_integers_) return encode(in_integers_->product(strip), dora, strip.rows, args);
  if (dora == nullptr) return encode(delta.product(strip), dora, strip.rows, args);
  std::optional<Product> inner;
  return find_product(*dora->inner()->pieces(), strip, inner) ? encode(inner, dora, strip.rows, args) : std::nullopt;
}

template <class AnyProduct>
std::optional<bool> ProductEncoder::encode(std::optional<AnyProduct> product, const Term* dora, Range rows,
                                           EncodeArgs args) const {
  if (!product || product->rank > kMaxFusedRank) return std::nullopt;
  const Codec& codec = encoder_.codec();
  point_to(*product, args);
  if (dora == nullptr) return codec.encode(args);

  // A first pass finds the norms. The blocks' scales then take the part of the change that is a multiple of the row.
  std::vector<float> squares(args.rows);
  codec.row_squares(args, squares.data());
  const int64_t blocks = args.columns / encoder_.type().block_weights;
  std::vector<RowGains> gains;
  std::vector<float> growth;
  for (int64_t row = 0; row < args.rows; ++row) {
    const RowGains own = gains.emplace_back(dora->gains(rows.begin + row, squares[row]));
    if (!(own.weights >= kMinScaleGrowth && own.weights <= kMaxScaleGrowth)) return std::nullopt;
    growth.insert(growth.end(), blocks, own.weights);
  }
  const std::vector<float> scaled = scale_rows(*product, gains);
  args.growth = growth.data();
  return codec.encode(args);
}

}  // namespace lorabake
