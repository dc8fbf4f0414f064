// The layout of each block type, as a table. A block is cut into groups, and for weight i of group g
//
//   value = scale · sub_scale[g] · level[i] − minimum · sub_minimum[g]
//
// where a type without sub-scales has sub_scale = 1 and sub_minimum = −1, and one without a minimum has minimum = 0.
#pragma once

#include "quant/rounding/levels.h"

namespace lorabake::LORABAKE_ISA {

// `width` bits of one byte of the block, from bit `shift` up.
struct Field {
  int byte = 0;
  int shift = 0;
  int width = 0;
};

// An unsigned code, whose upper bits may lie elsewhere.
struct Code {
  Field low;
  Field high = {};
};

enum class ScaleFormat : uint8_t {
  kHalf,
  kPowerOfTwo,    // one byte e, for 2^(e − 128)
  kE4M3PerGroup,  // no common scale; each sub-scale is half of an E4M3 byte
};

template <int Weights, int GroupWeights, int Bytes, class WeightLevels, class SubScaleLevels = void>
struct GridOf {
  static constexpr int kWeights = Weights;
  static constexpr int kGroupWeights = GroupWeights;
  static constexpr int kGroups = Weights / GroupWeights;
  static constexpr int kBytes = Bytes;
  using Levels = WeightLevels;
  using SubLevels = SubScaleLevels;  // of the sub-scales and the sub-minimums

  static constexpr ScaleFormat kScaleFormat = ScaleFormat::kHalf;
  static constexpr int kScaleByte = 0;
  static constexpr int kMinimumByte = -1;  // none
};

// Runs of 2·n weights share n bytes: the first n in the low nibbles, the next n in the high ones.
constexpr Field nibble(int start, int n, int i) { return {start + i / (2 * n) * n + i % n, i / n % 2 * 4, 4}; }
// Runs of 128 weights share 32 bytes, two bits each.
constexpr Field two_bits(int start, int i) { return {start + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2}; }
// 256 weights share 32 bytes, one bit each.
constexpr Field one_bit(int start, int i) { return {start + i % 32, i / 32, 1}; }

struct Q4_0 : GridOf<32, 32, 18, EvenLevels<-8, 7>> {
  static constexpr Code code(int i) { return {nibble(2, 16, i)}; }
};

struct Q4_1 : GridOf<32, 32, 20, EvenLevels<0, 15>> {
  static constexpr int kMinimumByte = 2;
  static constexpr Code code(int i) { return {nibble(4, 16, i)}; }
};

struct Q5_0 : GridOf<32, 32, 22, EvenLevels<-16, 15>> {
  static constexpr Code code(int i) { return {nibble(6, 16, i), {2 + i / 8, i % 8, 1}}; }
};

struct Q5_1 : GridOf<32, 32, 24, EvenLevels<0, 31>> {
  static constexpr int kMinimumByte = 2;
  static constexpr Code code(int i) { return {nibble(8, 16, i), {4 + i / 8, i % 8, 1}}; }
};

// ggml never writes −128, and its dot products rely on that.
struct Q8_0 : GridOf<32, 32, 34, ByteLevels<-127, 127>> {
  static constexpr Code code(int i) { return {{2 + i, 0, 8}}; }
};

struct Q2_K : GridOf<256, 16, 84, EvenLevels<0, 3>, EvenLevels<0, 15>> {
  static constexpr int kScaleByte = 80;
  static constexpr int kMinimumByte = 82;
  static constexpr Code code(int i) { return {two_bits(16, i)}; }
  static constexpr Code sub_scale(int g) { return {{g, 0, 4}}; }
  static constexpr Code sub_minimum(int g) { return {{g, 4, 4}}; }
};

struct Q3_K : GridOf<256, 16, 110, EvenLevels<-4, 3>, EvenLevels<-32, 31>> {
  static constexpr int kScaleByte = 108;
  static constexpr Code code(int i) { return {two_bits(32, i), one_bit(0, i)}; }
  static constexpr Code sub_scale(int g) { return {nibble(96, 8, g), {104 + g % 4, g / 4 * 2, 2}}; }
};

// Twelve bytes hold eight sub-scales and eight sub-minimums of six bits. The first four of each fill the low bits of
// eight bytes; the others have a nibble in the last four bytes, and the two top bits of those eight.
template <int Bytes, class WeightLevels>
struct SixBitGroups : GridOf<256, 32, Bytes, WeightLevels, EvenLevels<0, 63>> {
  static constexpr int kMinimumByte = 2;
  static constexpr Code sub_scale(int g) { return g < 4 ? Code{{4 + g, 0, 6}} : Code{{8 + g, 0, 4}, {g, 6, 2}}; }
  static constexpr Code sub_minimum(int g) { return g < 4 ? Code{{8 + g, 0, 6}} : Code{{8 + g, 4, 4}, {4 + g, 6, 2}}; }
};

struct Q4_K : SixBitGroups<144, EvenLevels<0, 15>> {
  static constexpr Code code(int i) { return {nibble(16, 32, i)}; }
};

struct Q5_K : SixBitGroups<176, EvenLevels<0, 31>> {
  static constexpr Code code(int i) { return {nibble(48, 32, i), one_bit(16, i)}; }
};

struct Q6_K : GridOf<256, 16, 210, EvenLevels<-32, 31>, ByteLevels<-128, 127>> {
  static constexpr int kScaleByte = 208;
  static constexpr Code code(int i) { return {nibble(0, 64, i), two_bits(128, i)}; }
  static constexpr Code sub_scale(int g) { return {{192 + g, 0, 8}}; }
};

struct IQ4_NL : GridOf<32, 32, 18, NonLinearLevels> {
  static constexpr Code code(int i) { return {nibble(2, 16, i)}; }
};

struct IQ4_XS : GridOf<256, 32, 136, NonLinearLevels, EvenLevels<-32, 31>> {
  static constexpr Code code(int i) { return {nibble(8, 16, i)}; }
  static constexpr Code sub_scale(int g) { return {nibble(4, 1, g), {2 + g / 4, g % 4 * 2, 2}}; }
};

struct MXFP4 : GridOf<32, 32, 17, E2M1Levels> {
  static constexpr ScaleFormat kScaleFormat = ScaleFormat::kPowerOfTwo;
  static constexpr Code code(int i) { return {nibble(1, 16, i)}; }
};

struct NVFP4 : GridOf<64, 16, 36, E2M1Levels> {
  static constexpr ScaleFormat kScaleFormat = ScaleFormat::kE4M3PerGroup;
  static constexpr Code code(int i) { return {nibble(4, 8, i)}; }
};

}  // namespace lorabake::LORABAKE_ISA
