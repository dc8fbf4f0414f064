// Rounding with error feedback, behind a table that is filled once for each instruction set. docs/rounding.md has the
// method. Like kernels.h, this header holds plain data only.
#pragma once

#include <cstdint>

#include "quant/kernels/kernels.h"

namespace lorabake {

// Columns are rounded in chunks of this many. Every block is a whole number of them.
inline constexpr int64_t kChunkColumns = 32;
// Rows lie in panels of this many, which are the right-hand factors of a `Product`.
inline constexpr int64_t kPanelRows = kPanelColumns;
inline constexpr int64_t kMaxBandRows = 256;
inline constexpr int64_t kMaxSubBlocks = 16;

// The second moments of a weight's inputs, H = diag(d) + U·Uᵀ. With the columns in `order`, H = K·Λ·Kᵀ for a unit upper
// triangular K, and K[i][j] = u_i · p_j.
struct HessianFactors {
  int64_t rank;
  const int32_t* order;   // [columns]
  const float* chunk_u;   // [chunk][rank][kChunkColumns], in `order`
  const float* chunk_p;   // [chunk][kChunkColumns][rank], in `order`
  const float* chunk_k;   // [chunk][j][i]: K within the chunk
  const float* diagonal;  // d, in stored order
  const float* stored_u;  // [sub-block][rank][sub-block's weights], in stored order
  const float* summed_u;  // [sub-block][rank]: the same, summed over the sub-block
};

// Some whole rows, unpacked. Each array is [panel][entries of a row][kPanelRows], with zeros after the last row.
struct FeedbackBand {
  int64_t panels;
  int64_t columns;
  float* errors;  // the targets until the quants are chosen, and then target − result
  float* changes;
  float* quants;
  float* scales;  // these two for each block
  float* minimums;
  float* sub_scales;  // these two for each sub-block
  float* sub_minimums;
  float* state;         // errors · U, with `rank` entries
  float* change_state;  // changes · U
  float* scratch;       // [kMaxSubBlocks + 2][rank][kPanelRows]
  uint64_t seed;
  int64_t first_row;  // in the whole tensor
  float slack;        // how far from 1 a column's `kept` may be
};

// Some rows of a band, which begin at a multiple of 16.
struct FeedbackRows {
  int64_t first;
  int64_t count;
  int64_t row_bytes;
  const uint8_t* old_blocks;    // whose scales stay where they suit the targets; or null
  const uint8_t* plain_blocks;  // the targets as `auto` rounds them, whose scales serve elsewhere
  const float* targets;         // [count][columns]
  const float* changes;         // the part of the targets that must be kept without bias
};

struct FeedbackCodec {
  const char* type;
  int64_t sub_block_weights;
  void (*unpack)(const FeedbackRows& rows, const FeedbackBand& band);
  // Chooses all the band's quants, and then refits its scales.
  void (*round)(const HessianFactors& hessian, const FeedbackBand& band);
  // Writes those of `count` rows from `first` on that `is_chosen`. It and `data` begin with row `first`.
  void (*pack)(const FeedbackBand& band, int64_t first, int64_t count, const uint8_t* is_chosen, uint8_t* data,
               int64_t row_bytes);
};

struct FeedbackKernels {
  const FeedbackCodec* codecs;
  int codec_count;
};

// Those of the instruction set that `kernels()` has.
const FeedbackKernels& feedback_kernels();

}  // namespace lorabake
