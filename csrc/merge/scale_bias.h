// Where the scales that `auto` updates would bend a change instead of adding noise to it, and what is done about that.
// quant/rounding/scale_update.h has the reason.
#pragma once

#include <vector>

#include "merge/tensor_delta.h"
#include "merge/tiling.h"

namespace lorabake {

// Within these, scales keep their sign and their precision. What is left beyond them is large, and gets new scales.
inline constexpr float kMinScaleGrowth = -0.5F;
inline constexpr float kMaxScaleGrowth = 1;

// Whether blocks of different rows point in like directions.
bool are_rows_alike(const Weights& weights);

// Whether a part of the change may be a multiple of each row, as with DoRA's magnitudes or weight decay.
bool may_follow_rows(const TensorDelta& delta);
// Whether it may depend on the row in another way, such as by a factor for each column.
bool may_follow_columns(const AppliedPatch& applied);

// Subtracts from `delta` its projection on the weights. Returns the factor of that for each block.
std::vector<float> take_growth(const CodecTile& tile, int64_t block_weights, const float* weights, float* delta);

}  // namespace lorabake
