// What the fused kernel is given. Plain data, shared by the host's code and the device's.
#pragma once

#include <cstdint>

#include "quant/kernels/kernels.h"

// The types that the kernel has, each by the name of its format in quant/rounding, which is the type's own.
#define LORABAKE_FUSED_TYPES(X) X(F32) X(F16) X(BF16) X(Q8_0) X(Q4_0) X(Q5_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K)

namespace lorabake::cuda {

#define LORABAKE_NAME_OF(Format) #Format,
inline constexpr const char* kFusedTypes[] = {LORABAKE_FUSED_TYPES(LORABAKE_NAME_OF)};
#undef LORABAKE_NAME_OF

// Of the weights and of the factors, in bytes.
inline constexpr int kAlignment = 16;

// A piece is padded with zeros to multiples of these, so that a thread's tile lies wholly inside it or outside.
inline constexpr int kPieceRows = 8;
inline constexpr int kPieceColumns = 32;

// upᵀ · down, with up as [rank][rows] and down as [rank][columns].
struct Piece {
  int64_t up;  // where it starts in `factors`
  int64_t down;
  int32_t rank;
  int32_t first_row;
  int32_t rows;
  int32_t first_column;
  int32_t columns;
};

// What went wrong in a launch. Any thread may set a field to 1.
struct ErrorFlags {
  int32_t is_damaged;  // a weight that changes was NaN or infinite
  int32_t overflows;
};

struct Launch {
  int type;  // an index of kFusedTypes
  const uint8_t* source;
  uint8_t* destination;  // may be the source
  int32_t rows;
  int32_t width;  // a whole number of blocks
  const Piece* pieces;
  int32_t piece_count;
  const float* factors;
  ErrorFlags* errors;
  uint64_t seed;
  Rounding rounding;  // as in EncodeArgs
};

}  // namespace lorabake::cuda
