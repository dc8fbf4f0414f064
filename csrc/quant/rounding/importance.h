// How much each column of a block matters: all alike, or as an importance matrix (imatrix) says. The rounding rules
// take either class.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

struct UniformImportance {
  static constexpr bool kIsUniform = true;

  LORABAKE_INLINE static float weight(int /*column*/) { return 1; }
  LORABAKE_INLINE static float importance_share(int /*column*/) { return 0; }
  LORABAKE_INLINE static F flip_probability(int /*column*/, F /*steps*/) { return splat(1); }
};

// From each column's mean squared input, relative to the tensor's average column. The constants were chosen on the
// outputs of the models in benchmarks/fidelity.
template <int Count>
class ColumnImportance {
 public:
  static constexpr bool kIsUniform = false;

  LORABAKE_OUTLINE explicit ColumnImportance(const float* importance) {
    for (int i = 0; i < Count; ++i) {
      const float fourth_root = __builtin_sqrtf(__builtin_sqrtf(importance[i] + kMinImportance));
      weights_[i] = fourth_root * __builtin_sqrtf(fourth_root);
      shares_[i] = importance[i] / (importance[i] + kImportanceAtHalfShare);
      flip_penalties_[i] =
          importance[i] * importance[i] * (1 / (kImportanceAtHalfProbability * kImportanceAtHalfProbability));
    }
  }

  // The column's weight in sums of squared errors: its importance to the power 3/8. The importance itself would let one
  // column decide for its whole block.
  LORABAKE_INLINE float weight(int column) const { return weights_[column]; }

  // From 0 for an ordinary column to 1 for one that dominates the weighted sums.
  LORABAKE_INLINE float importance_share(int column) const { return shares_[column]; }

  // The probability that a flip of a quant in this column is accepted, for a change of this many quantization steps. A
  // rare flip in an important column does more harm than leaving the change to other columns, unless the change is
  // sizeable.
  LORABAKE_INLINE F flip_probability(int column, F steps) const {
    return 1.0F / (1.0F + flip_penalties_[column] * max(1.0F - steps * (1 / kUnpenalisedSteps), F{}));
  }

 private:
  static constexpr float kMinImportance = 1e-3F;
  static constexpr float kImportanceAtHalfShare = 3;
  static constexpr float kImportanceAtHalfProbability = 15;
  static constexpr float kUnpenalisedSteps = 0.1F;

  float weights_[Count];
  float shares_[Count];
  float flip_penalties_[Count];
};

}  // namespace lorabake::LORABAKE_ISA
