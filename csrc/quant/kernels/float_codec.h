// Rows of floats: one weight to a lane.
#pragma once

#include "quant/kernels/kernels.h"
#include "quant/rounding/float_formats.h"
#include "quant/rounding/rng.h"
#include "quant/simd/load_store.h"

namespace lorabake::LORABAKE_ISA {

template <class Format>
void decode_floats(const uint8_t* data, int64_t row_bytes, float* values, int64_t rows, int64_t columns) {
  using Word = typename Format::Word;
  for (int64_t row = 0; row < rows; ++row, data += row_bytes, values += columns) {
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      store(values + column, Format::value_of(load_widened<Word>(data + column * sizeof(Word))));
    }
    if (column == columns) continue;
    Word rest[kLanes] = {};
    std::memcpy(rest, data + column * sizeof(Word), (columns - column) * sizeof(Word));
    const F last = Format::value_of(load_widened<Word>(rest));
    std::memcpy(values + column, &last, (columns - column) * sizeof(float));
  }
}

// Rounds the change into kLanes weights. Returns the lanes whose result does not fit.
template <class Format, bool Stochastic>
LORABAKE_INLINE I encode_float_lanes(void* data, const float* delta, uint64_t seed, int64_t index) {
  using Word = typename Format::Word;
  const U old = load_widened<Word>(data);
  const F weight = Format::value_of(old);
  const F change = load<F>(delta);
  F sum = weight + change;
  if constexpr (Stochastic) {
    sum = Format::add_stochastically(weight, change, Rng(seed, lane_numbers() + static_cast<uint32_t>(index)).first());
  }
  const I is_changed = change != 0.0F;
  store_narrowed<Word>(data, is_changed ? Format::nearest_bits(sum) : old);
  return is_changed & ~(abs(sum) <= Format::kMaxRounded);
}

template <class Format, bool Stochastic>
bool encode_float_rows(const EncodeArgs& args) {
  using Word = typename Format::Word;
  const int64_t columns = args.columns;
  I overflows = {};
  for (int64_t row = 0; row < args.rows; ++row) {
    uint8_t* data = args.data + row * args.row_bytes;
    const float* delta = args.delta + row * columns;
    const int64_t index = args.first_index + row * args.row_stride;
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      overflows |= encode_float_lanes<Format, Stochastic>(data + column * sizeof(Word), delta + column, args.seed,
                                                          index + column);
    }
    if (column == columns) continue;
    Word rest[kLanes] = {};
    float rest_delta[kLanes] = {};
    std::memcpy(rest, data + column * sizeof(Word), (columns - column) * sizeof(Word));
    std::memcpy(rest_delta, delta + column, (columns - column) * sizeof(float));
    overflows |= encode_float_lanes<Format, Stochastic>(rest, rest_delta, args.seed, index + column);
    std::memcpy(data + column * sizeof(Word), rest, (columns - column) * sizeof(Word));
  }
  return !any(overflows);
}

template <class Format>
bool encode_floats(const EncodeArgs& args) {
  return args.rounding == Rounding::kStochastic ? encode_float_rows<Format, true>(args)
                                                : encode_float_rows<Format, false>(args);
}

}  // namespace lorabake::LORABAKE_ISA
