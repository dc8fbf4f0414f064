// What the fused kernel is given. Plain data, shared by the host's code and the device's.
#pragma once

#include <cstdint>

namespace lorabake::cuda {

// In the order of `Kernels` in kernel.h.
inline constexpr const char* kFusedTypes[] = {"F32",  "F16",  "BF16", "Q8_0", "Q4_0", "Q5_0",
                                              "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"};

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
  bool is_stochastic;  // otherwise nearest for floats and automatic for blocks, as in EncodeArgs
};

}  // namespace lorabake::cuda
