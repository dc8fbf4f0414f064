// The byte layout of each quantized format, as a table. A block is cut into sub-blocks, and weight i of sub-block g is
//
//   value = scale · sub_scale[g] · quant[i] − minimum · sub_minimum[g]
//
// where a format without sub-scales has sub_scale = 1 and sub_minimum = −1, and one without a minimum has minimum = 0.
// The words, beside those of ggml-common.h and ggml-quants.c:
//
//   block        a block, or a K-quant's super-block
//   scale        d; in this folder, "scale" is never an adapter's factor
//   minimum      m, or dmin
//   sub_scale    sc, from `scales`
//   sub_minimum  m, from `scales`
//   code         the bits in qs, ql, qh and hmask
//   quant        the number that a code stands for: q − 8 in Q4_0, kvalues_iq4nl[q] in IQ4_NL
//   step         scale · sub_scale, by which a value changes when its quant grows by 1
//   offset       minimum · sub_minimum
#pragma once

#include "quant/rounding/quants.h"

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
  kF16,
  kE8M0,             // one byte e, for 2^(e − 128)
  kE4M3PerSubBlock,  // no common scale; each sub-scale is half of an E4M3 byte
};

// The constants of a format. Each format adds `code(i)`, the place of weight i, and with sub-scales `sub_scale(g)` and
// `sub_minimum(g)`.
template <int Weights, int SubBlockWeights, int Bytes, class WeightQuants, class SubScaleQuants = void>
struct QuantFormatBase {
  static constexpr int kWeights = Weights;
  static constexpr int kSubBlockWeights = SubBlockWeights;
  static constexpr int kSubBlocks = Weights / SubBlockWeights;
  static constexpr int kBytes = Bytes;
  using Quants = WeightQuants;
  using ScaleQuants = SubScaleQuants;  // of the sub-scales and the sub-minimums

  static constexpr ScaleFormat kScaleFormat = ScaleFormat::kF16;
  static constexpr int kScaleByte = 0;
  static constexpr int kMinimumByte = -1;  // none
};

// Runs of 2·n weights share n bytes: the first n in the low nibbles, the next n in the high ones.
constexpr Field nibble(int start, int n, int i) { return {start + i / (2 * n) * n + i % n, i / n % 2 * 4, 4}; }
// Runs of 128 weights share 32 bytes, two bits each.
constexpr Field two_bits(int start, int i) { return {start + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2}; }
// 256 weights share 32 bytes, one bit each.
constexpr Field one_bit(int start, int i) { return {start + i % 32, i / 32, 1}; }

struct Q4_0 : QuantFormatBase<32, 32, 18, UniformQuants<-8, 7>> {
  static constexpr Code code(int i) { return {nibble(2, 16, i)}; }
};

struct Q4_1 : QuantFormatBase<32, 32, 20, UniformQuants<0, 15>> {
  static constexpr int kMinimumByte = 2;
  static constexpr Code code(int i) { return {nibble(4, 16, i)}; }
};

struct Q5_0 : QuantFormatBase<32, 32, 22, UniformQuants<-16, 15>> {
  static constexpr Code code(int i) { return {nibble(6, 16, i), {2 + i / 8, i % 8, 1}}; }
};

struct Q5_1 : QuantFormatBase<32, 32, 24, UniformQuants<0, 31>> {
  static constexpr int kMinimumByte = 2;
  static constexpr Code code(int i) { return {nibble(8, 16, i), {4 + i / 8, i % 8, 1}}; }
};

// ggml never writes −128, and its dot products rely on that.
struct Q8_0 : QuantFormatBase<32, 32, 34, Int8Quants<-127, 127>> {
  static constexpr Code code(int i) { return {{2 + i, 0, 8}}; }
};

struct Q2_K : QuantFormatBase<256, 16, 84, UniformQuants<0, 3>, UniformQuants<0, 15>> {
  static constexpr int kScaleByte = 80;
  static constexpr int kMinimumByte = 82;
  static constexpr Code code(int i) { return {two_bits(16, i)}; }
  static constexpr Code sub_scale(int g) { return {{g, 0, 4}}; }
  static constexpr Code sub_minimum(int g) { return {{g, 4, 4}}; }
};

struct Q3_K : QuantFormatBase<256, 16, 110, UniformQuants<-4, 3>, UniformQuants<-32, 31>> {
  static constexpr int kScaleByte = 108;
  static constexpr Code code(int i) { return {two_bits(32, i), one_bit(0, i)}; }
  static constexpr Code sub_scale(int g) { return {nibble(96, 8, g), {104 + g % 4, g / 4 * 2, 2}}; }
};

// Twelve bytes hold eight sub-scales and eight sub-minimums of six bits. The first four of each fill the low bits of
// eight bytes; the others have a nibble in the last four bytes, and the two top bits of those eight.
template <int Bytes, class WeightQuants>
struct SixBitScales : QuantFormatBase<256, 32, Bytes, WeightQuants, UniformQuants<0, 63>> {
  static constexpr int kMinimumByte = 2;
  static constexpr Code sub_scale(int g) { return g < 4 ? Code{{4 + g, 0, 6}} : Code{{8 + g, 0, 4}, {g, 6, 2}}; }
  static constexpr Code sub_minimum(int g) { return g < 4 ? Code{{8 + g, 0, 6}} : Code{{8 + g, 4, 4}, {4 + g, 6, 2}}; }
};

struct Q4_K : SixBitScales<144, UniformQuants<0, 15>> {
  static constexpr Code code(int i) { return {nibble(16, 32, i)}; }
};

struct Q5_K : SixBitScales<176, UniformQuants<0, 31>> {
  static constexpr Code code(int i) { return {nibble(48, 32, i), one_bit(16, i)}; }
};

struct Q6_K : QuantFormatBase<256, 16, 210, UniformQuants<-32, 31>, Int8Quants<-128, 127>> {
  static constexpr int kScaleByte = 208;
  static constexpr Code code(int i) { return {nibble(0, 64, i), two_bits(128, i)}; }
  static constexpr Code sub_scale(int g) { return {{192 + g, 0, 8}}; }
};

struct IQ4_NL : QuantFormatBase<32, 32, 18, NonLinearQuants> {
  static constexpr Code code(int i) { return {nibble(2, 16, i)}; }
};

struct IQ4_XS : QuantFormatBase<256, 32, 136, NonLinearQuants, UniformQuants<-32, 31>> {
  static constexpr Code code(int i) { return {nibble(8, 16, i)}; }
  static constexpr Code sub_scale(int g) { return {nibble(4, 1, g), {2 + g / 4, g % 4 * 2, 2}}; }
};

struct MXFP4 : QuantFormatBase<32, 32, 17, E2M1Quants> {
  static constexpr ScaleFormat kScaleFormat = ScaleFormat::kE8M0;
  static constexpr Code code(int i) { return {nibble(1, 16, i)}; }
};

struct NVFP4 : QuantFormatBase<64, 16, 36, E2M1Quants> {
  static constexpr ScaleFormat kScaleFormat = ScaleFormat::kE4M3PerSubBlock;
  static constexpr Code code(int i) { return {nibble(4, 8, i)}; }
};

}  // namespace lorabake::LORABAKE_ISA
