// How much each column of a block matters. The rules are written once, for either of these.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

struct EqualColumns {
  static constexpr bool kAreEqual = true;

  LORABAKE_INLINE static float weight(int /*column*/) { return 1; }
  LORABAKE_INLINE static float heaviness(int /*column*/) { return 0; }
  LORABAKE_INLINE static F willingness(int /*column*/, F /*gaps*/) { return splat(1); }
};

// From each column's mean squared input, relative to the tensor's average column. The constants were chosen on the
// outputs of the models in benchmarks/fidelity.
template <int Count>
class WeightedColumns {
 public:
  static constexpr bool kAreEqual = false;

  LORABAKE_INLINE explicit WeightedColumns(const float* importance) {
    for (int i = 0; i < Count; ++i) {
      const float fourth_root = __builtin_sqrtf(__builtin_sqrtf(importance[i] + kLeastImportance));
      weights_[i] = fourth_root * __builtin_sqrtf(fourth_root);
      heaviness_[i] = importance[i] / (importance[i] + kHalfHeavy);
      reluctance_[i] = importance[i] * importance[i] * (1 / (kHalfWilling * kHalfWilling));
    }
  }

  // Importance to the power 3/8: the importance itself would let one column decide for its whole block.
  LORABAKE_INLINE float weight(int column) const { return weights_[column]; }

  // From 0 for an ordinary column to 1 for one that dominates the weighted sums.
  LORABAKE_INLINE float heaviness(int column) const { return heaviness_[column]; }

  // The share of its code moves that a weight accepts, when its change is this many gaps between levels. A rare
  // move in a heavy column does more harm than leaving the change to other columns, unless the change is sizeable.
  LORABAKE_INLINE F willingness(int column, F gaps) const {
    return 1.0F / (1.0F + reluctance_[column] * max(1.0F - gaps * (1 / kSizeableGaps), F{}));
  }

 private:
  static constexpr float kLeastImportance = 1e-3F;
  static constexpr float kHalfHeavy = 3;
  static constexpr float kHalfWilling = 15;
  static constexpr float kSizeableGaps = 0.1F;

  float weights_[Count];
  float heaviness_[Count];
  float reluctance_[Count];
};

}  // namespace lorabake::LORABAKE_ISA
