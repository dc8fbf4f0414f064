// The quickest way from factors to bytes: the codec multiplies the change out itself, so that it is never stored.
#pragma once

#include <memory>
#include <optional>

#include "adapter/integer_term.h"
#include "merge/encoder.h"

namespace lorabake {

class ProductEncoder {
 public:
  ProductEncoder(const TensorDelta& delta, const Encoder& encoder, const Tiling& tiling);

  // The whole change in integers, or null.
  const Term* in_integers() const { return in_integers_ && !is_dora_ ? in_integers_.get() : other_in_integers_.get(); }
  // The width of a strip: a whole number of tiles.
  int64_t strip_columns() const { return strip_columns_; }
  // As Encoder::encode. Nothing, and nothing done, unless the change in the strip is one product that the codec takes,
  // or a DoRA around one.
  std::optional<bool> encode(const BandDelta& delta, const Tile& strip, uint8_t* data, const uint8_t* source) const;

 private:
  template <class AnyProduct>
  std::optional<bool> encode(std::optional<AnyProduct> product, const Term* dora, Range rows, EncodeArgs args) const;

  const Encoder& encoder_;
  const Tiling& tiling_;
  bool is_dora_;
  std::unique_ptr<IntegerTerm> in_integers_;  // or null; of a DoRA, its inner terms
  std::unique_ptr<Term> other_in_integers_;   // or null: a change that is no sum of products
  int64_t strip_columns_;
};

}  // namespace lorabake
