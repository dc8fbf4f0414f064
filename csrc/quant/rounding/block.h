// A quantized block with its fields as numbers, unpacked from its bytes and packed into them.
#pragma once

#include <type_traits>

#include "quant/rounding/float_formats.h"
#include "quant/rounding/quant_formats.h"

namespace lorabake::LORABAKE_ISA {

// Reads a field of a block, whose bytes are held as little-endian 32-bit words.
LORABAKE_INLINE U get(const U* words, Field field) {
  return words[field.byte / 4] >> static_cast<uint32_t>(field.byte % 4 * 8 + field.shift) & ((1U << field.width) - 1);
}

LORABAKE_INLINE U get(const U* words, Code code) {
  const U low = get(words, code.low);
  return code.high.width == 0 ? low : low | get(words, code.high) << static_cast<uint32_t>(code.low.width);
}

// Writes a field. The words must start as zero, and `value` must fit the field.
LORABAKE_INLINE void put(U* words, Field field, U value) {
  words[field.byte / 4] |= value << static_cast<uint32_t>(field.byte % 4 * 8 + field.shift);
}

LORABAKE_INLINE void put(U* words, Code code, U value) {
  put(words, code.low, code.high.width == 0 ? value : value & ((1U << code.low.width) - 1));
  if (code.high.width != 0) put(words, code.high, value >> static_cast<uint32_t>(code.low.width));
}

// One block in each lane. While it is being rounded its scales may be any real number; `pack` needs ones that the
// format can store.
template <class QuantFormat>
struct Block {
  using Quants = typename QuantFormat::Quants;
  using ScaleQuants = typename QuantFormat::ScaleQuants;
  static constexpr bool kHasMinimum = QuantFormat::kMinimumByte >= 0;
  static constexpr bool kHasSubScales = !std::is_void_v<ScaleQuants>;

  F scale;
  F minimum;
  F sub_scale[QuantFormat::kSubBlocks];
  F sub_minimum[QuantFormat::kSubBlocks];
  F quant[QuantFormat::kWeights];

  // value = step · quant − offset
  LORABAKE_INLINE F step(int sub_block) const { return scale * sub_scale[sub_block]; }
  LORABAKE_INLINE F offset(int sub_block) const { return kHasMinimum ? minimum * sub_minimum[sub_block] : F{}; }

  // Dequantizes the block.
  LORABAKE_RULE void values(F (&out)[QuantFormat::kWeights]) const {
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F sub_block_step = step(sub_block);
      const F sub_block_offset = offset(sub_block);
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i)
        out[i] = sub_block_step * quant[i] - sub_block_offset;
    }
  }

  // The lanes whose scales are within the range that the format stores.
  LORABAKE_INLINE I is_finite() const {
    if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE4M3PerSubBlock) {
      I finite = ~I{};
      for (const F half : sub_scale) finite &= half <= E4M3::kMax / 2;
      return finite;
    }
    const float largest = QuantFormat::kScaleFormat == ScaleFormat::kF16 ? F16::kMax : kMaxFloat / 16;
    return (abs(scale) <= largest) & (abs(minimum) <= largest);
  }

  LORABAKE_RULE void unpack(const U* __restrict words) {
    unpack_scales(words);
    LORABAKE_UNROLL(256)
    for (int i = 0; i < QuantFormat::kWeights; ++i) quant[i] = Quants::quant_of(get(words, QuantFormat::code(i)));
  }

  LORABAKE_RULE void pack(U* __restrict words) const {
    pack_scales(words);
    LORABAKE_UNROLL(256)
    for (int i = 0; i < QuantFormat::kWeights; ++i) put(words, QuantFormat::code(i), Quants::code_of(quant[i]));
  }

  // Copies the chosen lanes from `other`.
  LORABAKE_RULE void blend(I chosen, const Block& other) {
    scale = chosen ? other.scale : scale;
    minimum = chosen ? other.minimum : minimum;
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      sub_scale[sub_block] = chosen ? other.sub_scale[sub_block] : sub_scale[sub_block];
      sub_minimum[sub_block] = chosen ? other.sub_minimum[sub_block] : sub_minimum[sub_block];
    }
    for (int i = 0; i < QuantFormat::kWeights; ++i) quant[i] = chosen ? other.quant[i] : quant[i];
  }

 private:
  static constexpr Field kScaleField = {QuantFormat::kScaleByte, 0,
                                        QuantFormat::kScaleFormat == ScaleFormat::kF16 ? 16 : 8};
  static constexpr Field kMinimumField = {QuantFormat::kMinimumByte, 0, 16};

  LORABAKE_INLINE void unpack_scales(const U* words) {
    scale = splat(1);
    minimum = F{};
    if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kF16) scale = F16::value_of(get(words, kScaleField));
    if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE8M0)
      scale = 0.5F * from_bits(get(words, kScaleField) << 23U);
    if constexpr (kHasMinimum) minimum = F16::value_of(get(words, kMinimumField));
    LORABAKE_UNROLL(16)
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      sub_scale[sub_block] = splat(1);
      sub_minimum[sub_block] = splat(-1);
      if constexpr (kHasSubScales)
        sub_scale[sub_block] = ScaleQuants::quant_of(get(words, QuantFormat::sub_scale(sub_block)));
      if constexpr (kHasSubScales && kHasMinimum)
        sub_minimum[sub_block] = ScaleQuants::quant_of(get(words, QuantFormat::sub_minimum(sub_block)));
      if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE4M3PerSubBlock) {
        // ggml ignores the sign, and reads NaN as 0.
        sub_scale[sub_block] = max(0.5F * E4M3::value_of(get(words, Field{sub_block, 0, 7})), F{});
      }
    }
  }

  LORABAKE_INLINE void pack_scales(U* words) const {
    if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kF16) put(words, kScaleField, F16::nearest_bits(scale));
    if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE8M0)
      put(words, kScaleField, bits_of(abs(2.0F * scale)) >> 23U);
    if constexpr (kHasMinimum) put(words, kMinimumField, F16::nearest_bits(minimum));
    LORABAKE_UNROLL(16)
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      if constexpr (kHasSubScales)
        put(words, QuantFormat::sub_scale(sub_block), ScaleQuants::code_of(sub_scale[sub_block]));
      if constexpr (kHasSubScales && kHasMinimum)
        put(words, QuantFormat::sub_minimum(sub_block), ScaleQuants::code_of(sub_minimum[sub_block]));
      if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kE4M3PerSubBlock) {
        put(words, Field{sub_block, 0, 8}, E4M3::nearest_bits(abs(2.0F * sub_scale[sub_block])));
      }
    }
  }
};

}  // namespace lorabake::LORABAKE_ISA
