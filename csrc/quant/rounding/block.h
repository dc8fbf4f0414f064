// A quantized block with its fields as numbers, and the way to and from its bytes.
#pragma once

#include <type_traits>

#include "quant/rounding/floats.h"
#include "quant/rounding/grids.h"

namespace lorabake::LORABAKE_ISA {

// A block's bytes are held as little-endian 32-bit words.
LORABAKE_INLINE U get(const U* words, Field field) {
  return words[field.byte / 4] >> static_cast<uint32_t>(field.byte % 4 * 8 + field.shift) & ((1U << field.width) - 1);
}

LORABAKE_INLINE U get(const U* words, Code code) {
  const U low = get(words, code.low);
  return code.high.width == 0 ? low : low | get(words, code.high) << static_cast<uint32_t>(code.low.width);
}

// The words start as zero, and `value` fits the field.
LORABAKE_INLINE void put(U* words, Field field, U value) {
  words[field.byte / 4] |= value << static_cast<uint32_t>(field.byte % 4 * 8 + field.shift);
}

LORABAKE_INLINE void put(U* words, Code code, U value) {
  put(words, code.low, code.high.width == 0 ? value : value & ((1U << code.low.width) - 1));
  if (code.high.width != 0) put(words, code.high, value >> static_cast<uint32_t>(code.low.width));
}

// Scales may hold any real number while a rule is at work, and must be ones that the type can store by `pack`.
template <class Grid>
struct Block {
  using Levels = typename Grid::Levels;
  using SubLevels = typename Grid::SubLevels;
  static constexpr bool kHasMinimum = Grid::kMinimumByte >= 0;
  static constexpr bool kHasSubScales = !std::is_void_v<SubLevels>;

  F scale;
  F minimum;
  F sub_scale[Grid::kGroups];
  F sub_minimum[Grid::kGroups];
  F level[Grid::kWeights];

  // value = step · level − offset
  LORABAKE_INLINE F step(int group) const { return scale * sub_scale[group]; }
  LORABAKE_INLINE F offset(int group) const { return kHasMinimum ? minimum * sub_minimum[group] : F{}; }

  LORABAKE_RULE void values(F (&out)[Grid::kWeights]) const {
    for (int group = 0, i = 0; group < Grid::kGroups; ++group) {
      const F group_step = step(group);
      const F group_offset = offset(group);
      for (int n = 0; n < Grid::kGroupWeights; ++n, ++i) out[i] = group_step * level[i] - group_offset;
    }
  }

  LORABAKE_INLINE I is_finite() const {
    if constexpr (Grid::kScaleFormat == ScaleFormat::kE4M3PerGroup) {
      I finite = ~I{};
      for (const F half : sub_scale) finite &= half <= E4M3::kLargest / 2;
      return finite;
    }
    const float largest = Grid::kScaleFormat == ScaleFormat::kHalf ? Half::kLargest : kLargestFloat / 16;
    return (abs(scale) <= largest) & (abs(minimum) <= largest);
  }

  LORABAKE_RULE void unpack(const U* __restrict words) {
    unpack_scales(words);
    LORABAKE_UNROLL(256)
    for (int i = 0; i < Grid::kWeights; ++i) level[i] = Levels::level_of(get(words, Grid::code(i)));
  }

  LORABAKE_RULE void pack(U* __restrict words) const {
    pack_scales(words);
    LORABAKE_UNROLL(256)
    for (int i = 0; i < Grid::kWeights; ++i) put(words, Grid::code(i), Levels::code_of(level[i]));
  }

  // Takes the lanes of `other` that are chosen.
  LORABAKE_RULE void take(I chosen, const Block& other) {
    scale = chosen ? other.scale : scale;
    minimum = chosen ? other.minimum : minimum;
    for (int group = 0; group < Grid::kGroups; ++group) {
      sub_scale[group] = chosen ? other.sub_scale[group] : sub_scale[group];
      sub_minimum[group] = chosen ? other.sub_minimum[group] : sub_minimum[group];
    }
    for (int i = 0; i < Grid::kWeights; ++i) level[i] = chosen ? other.level[i] : level[i];
  }

 private:
  static constexpr Field kScaleField = {Grid::kScaleByte, 0, Grid::kScaleFormat == ScaleFormat::kHalf ? 16 : 8};
  static constexpr Field kMinimumField = {Grid::kMinimumByte, 0, 16};

  LORABAKE_INLINE void unpack_scales(const U* words) {
    scale = splat(1);
    minimum = F{};
    if constexpr (Grid::kScaleFormat == ScaleFormat::kHalf) scale = Half::value_of(get(words, kScaleField));
    if constexpr (Grid::kScaleFormat == ScaleFormat::kPowerOfTwo)
      scale = 0.5F * from_bits(get(words, kScaleField) << 23U);
    if constexpr (kHasMinimum) minimum = Half::value_of(get(words, kMinimumField));
    LORABAKE_UNROLL(16)
    for (int group = 0; group < Grid::kGroups; ++group) {
      sub_scale[group] = splat(1);
      sub_minimum[group] = splat(-1);
      if constexpr (kHasSubScales) sub_scale[group] = SubLevels::level_of(get(words, Grid::sub_scale(group)));
      if constexpr (kHasSubScales && kHasMinimum)
        sub_minimum[group] = SubLevels::level_of(get(words, Grid::sub_minimum(group)));
      if constexpr (Grid::kScaleFormat == ScaleFormat::kE4M3PerGroup) {
        // ggml ignores the sign, and reads NaN as 0.
        sub_scale[group] = max(0.5F * E4M3::value_of(get(words, Field{group, 0, 7})), F{});
      }
    }
  }

  LORABAKE_INLINE void pack_scales(U* words) const {
    if constexpr (Grid::kScaleFormat == ScaleFormat::kHalf) put(words, kScaleField, Half::nearest_bits(scale));
    if constexpr (Grid::kScaleFormat == ScaleFormat::kPowerOfTwo)
      put(words, kScaleField, bits_of(abs(2.0F * scale)) >> 23U);
    if constexpr (kHasMinimum) put(words, kMinimumField, Half::nearest_bits(minimum));
    LORABAKE_UNROLL(16)
    for (int group = 0; group < Grid::kGroups; ++group) {
      if constexpr (kHasSubScales) put(words, Grid::sub_scale(group), SubLevels::code_of(sub_scale[group]));
      if constexpr (kHasSubScales && kHasMinimum)
        put(words, Grid::sub_minimum(group), SubLevels::code_of(sub_minimum[group]));
      if constexpr (Grid::kScaleFormat == ScaleFormat::kE4M3PerGroup) {
        put(words, Field{group, 0, 8}, E4M3::nearest_bits(abs(2.0F * sub_scale[group])));
      }
    }
  }
};

}  // namespace lorabake::LORABAKE_ISA
