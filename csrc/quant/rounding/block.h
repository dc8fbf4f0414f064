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

// A quad is the codes of four neighbouring weights, one in each byte of a word.
inline constexpr uint32_t kEachByte = 0x01010101;

// Whether these fields of a quad's weights lie at the same bits of neighbouring bytes, as all but a few do.
LORABAKE_INLINE constexpr bool lie_side_by_side(Field first, Field last) {
  return last.byte == first.byte + 3 && last.shift == first.shift;
}

// Reads one field of each of a quad's weights. Those that do not lie side by side follow each other in one byte.
LORABAKE_INLINE U get_quad(const U* words, Field first, Field last) {
  U quad = {};
  if (!lie_side_by_side(first, last)) {
    LORABAKE_UNROLL(4)
    for (int k = 0; k < 4; ++k)
      quad |= get(words, Field{first.byte, first.shift + k * first.width, first.width}) << 8U * k;
    return quad;
  }
  const uint32_t skipped = first.byte % 4 * 8;
  quad = words[first.byte / 4] >> skipped;
  if (skipped != 0) quad |= words[first.byte / 4 + 1] << (32 - skipped);
  return quad >> static_cast<uint32_t>(first.shift) & kEachByte * ((1U << first.width) - 1);
}

LORABAKE_INLINE void put_quad(U* words, Field first, Field last, U quad) {
  if (!lie_side_by_side(first, last)) {
    LORABAKE_UNROLL(4)
    for (int k = 0; k < 4; ++k)
      put(words, Field{first.byte, first.shift + k * first.width, first.width}, quad >> 8U * k & 0xFFU);
    return;
  }
  const uint32_t skipped = first.byte % 4 * 8;
  words[first.byte / 4] |= quad << (skipped + first.shift);
  if (skipped != 0) words[first.byte / 4 + 1] |= quad >> (32 - skipped - first.shift);
}

// One block's in each lane. While it is being rounded they may be any real number; packing needs ones that the format
// can store.
template <class QuantFormat>
struct Scales {
  using Quants = typename QuantFormat::Quants;
  using ScaleQuants = typename QuantFormat::ScaleQuants;
  static constexpr bool kHasMinimum = QuantFormat::kMinimumByte >= 0;
  static constexpr bool kHasSubScales = !std::is_void_v<ScaleQuants>;

  F scale;
  F minimum;
  F sub_scale[QuantFormat::kSubBlocks];
  F sub_minimum[QuantFormat::kSubBlocks];

  // value = step · quant − offset
  LORABAKE_INLINE F step(int sub_block) const { return scale * sub_scale[sub_block]; }
  LORABAKE_INLINE F offset(int sub_block) const { return kHasMinimum ? minimum * sub_minimum[sub_block] : F{}; }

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

  // Copies the chosen lanes from `other`.
  LORABAKE_INLINE void blend_scales(I chosen, const Scales& other) {
    scale = chosen ? other.scale : scale;
    minimum = chosen ? other.minimum : minimum;
    for (int sub_block = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      sub_scale[sub_block] = chosen ? other.sub_scale[sub_block] : sub_scale[sub_block];
      sub_minimum[sub_block] = chosen ? other.sub_minimum[sub_block] : sub_minimum[sub_block];
    }
  }

 protected:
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

// A block with its codes in quads, which is all that a small change needs. Those of uniform quants count up from the
// lowest, so a move is added to the quad.
template <class QuantFormat>
struct CodedBlock : Scales<QuantFormat> {
  using Quants = typename QuantFormat::Quants;
  static constexpr int kQuads = QuantFormat::kWeights / 4;

  U quads[kQuads];

  LORABAKE_INLINE static U quad_of(const F* quants) {
    U quad = {};
    LORABAKE_UNROLL(4)
    for (int k = 0; k < 4; ++k) quad |= Quants::code_of(quants[k]) << 8U * k;
    return quad ^ kEachByte * Quants::kSignBit;
  }

  LORABAKE_OUTLINE void get_quants(F* __restrict quants) const {
    for (int j = 0; j < kQuads; ++j) {
      const U quad = quads[j] ^ kEachByte * Quants::kSignBit;
      LORABAKE_UNROLL(4)
      for (int k = 0; k < 4; ++k) quants[4 * j + k] = Quants::quant_of(quad >> 8U * k & 0xFFU);
    }
  }

  LORABAKE_OUTLINE void set_quants(const F* __restrict quants) {
    for (int j = 0; j < kQuads; ++j) quads[j] = quad_of(quants + 4 * j);
  }

  LORABAKE_OUTLINE void unpack(const U* __restrict words) {
    this->unpack_scales(words);
    LORABAKE_UNROLL(64)
    for (int j = 0; j < kQuads; ++j) {
      const Code first = QuantFormat::code(4 * j);
      const Code last = QuantFormat::code(4 * j + 3);
      quads[j] = get_quad(words, first.low, last.low) ^ kEachByte * Quants::kSignBit;
      if (first.high.width != 0)
        quads[j] |= get_quad(words, first.high, last.high) << static_cast<uint32_t>(first.low.width);
    }
  }

  LORABAKE_INLINE static CodedBlock of(const U* words) {
    CodedBlock block;
    block.unpack(words);
    return block;
  }

  LORABAKE_OUTLINE void pack(U* __restrict words) const {
    LORABAKE_UNROLL(64)
    for (int word = 0; word < (QuantFormat::kBytes + 3) / 4; ++word) words[word] = U{};
    this->pack_scales(words);
    LORABAKE_UNROLL(64)
    for (int j = 0; j < kQuads; ++j) {
      const Code first = QuantFormat::code(4 * j);
      const Code last = QuantFormat::code(4 * j + 3);
      const U quad = quads[j] ^ kEachByte * Quants::kSignBit;
      const U low = first.high.width == 0 ? quad : quad & kEachByte * ((1U << first.low.width) - 1);
      put_quad(words, first.low, last.low, low);
      if (first.high.width != 0)
        put_quad(words, first.high, last.high, (quad ^ low) >> static_cast<uint32_t>(first.low.width));
    }
  }

  LORABAKE_OUTLINE void blend(I chosen, const CodedBlock& other) {
    this->blend_scales(chosen, other);
    for (int j = 0; j < kQuads; ++j) quads[j] = chosen ? other.quads[j] : quads[j];
  }
};

// A block with its quants as numbers.
template <class QuantFormat>
struct Block : Scales<QuantFormat> {
  F quant[QuantFormat::kWeights];

  // Dequantizes the block.
  LORABAKE_RULE void values(F (&out)[QuantFormat::kWeights]) const {
    for (int sub_block = 0, i = 0; sub_block < QuantFormat::kSubBlocks; ++sub_block) {
      const F sub_block_step = this->step(sub_block);
      const F sub_block_offset = this->offset(sub_block);
      for (int n = 0; n < QuantFormat::kSubBlockWeights; ++n, ++i)
        out[i] = sub_block_step * quant[i] - sub_block_offset;
    }
  }

  LORABAKE_INLINE void unpack(const U* words) {
    const auto stored = CodedBlock<QuantFormat>::of(words);
    static_cast<Scales<QuantFormat>&>(*this) = stored;
    stored.get_quants(quant);
  }

  LORABAKE_INLINE CodedBlock<QuantFormat> coded() const {
    CodedBlock<QuantFormat> stored;
    static_cast<Scales<QuantFormat>&>(stored) = *this;
    stored.set_quants(quant);
    return stored;
  }

  LORABAKE_INLINE void pack(U* words) const { coded().pack(words); }
};

}  // namespace lorabake::LORABAKE_ISA
