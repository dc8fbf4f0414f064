// Rounding a change that is small beside the grid's steps.
//
// The scales carry what they can (carry.h). The codes move at random, with chances proportional to the change, and one
// gain for the block makes up for the codes that cannot or should not move. So on average <result − weight, change> =
// <change, change> in every block.
#pragma once

#include "quant/rounding/carry.h"
#include "quant/rounding/sharpen.h"

namespace lorabake::LORABAKE_ISA {

// A group with no step in a block that has a scale gets the smallest step, and the levels that keep its values.
template <class Grid>
LORABAKE_INLINE void revive_groups(Block<Grid>& block) {
  if constexpr (Block<Grid>::kHasSubScales) {
    const F zero = round_to_level<typename Grid::Levels>(F{}, splat(0.5F));
    for (int group = 0; group < Grid::kGroups; ++group) {
      const I is_dead = block.sub_scale[group] == 0.0F;
      if (!any(is_dead)) continue;
      block.sub_scale[group] = is_dead ? splat(1) : block.sub_scale[group];
      F* levels = block.level + group * Grid::kGroupWeights;
      for (int i = 0; i < Grid::kGroupWeights; ++i) levels[i] = is_dead ? zero : levels[i];
    }
  }
}

// Measures a change against a block's grid, and can then round it in.
template <class Grid, class Columns>
class Nudge {
 public:
  LORABAKE_INLINE Nudge(const Block<Grid>& block, const F (&delta)[Grid::kWeights], const Columns& columns)
      : delta_(delta), columns_(columns) {
    for (int group = 0; group < Grid::kGroups; ++group) measure_group(block, group);
  }

  // The mean magnitude of the change, in gaps between levels. NaN for a block with no scale.
  LORABAKE_INLINE F gaps() const { return size_ / (kLevelGap * Grid::kGroupWeights * steps_); }

  // Returns the lanes where it fails, because too much of the change lies with codes that cannot move.
  LORABAKE_INLINE I apply(Block<Grid>& block, const Draws& draws) {
    const F unmet = share_out(block, draws);
    if (const F share = sharpness(); any(share > 0.0F)) sharpen(block, delta_, share, moves_);
    for (int i = 0; i < Grid::kWeights; ++i) {
      block.level[i] = round_to_level<Levels>(block.level[i] + moves_[i], draws[i]);
    }
    // Clamping is the lesser evil until it costs what a new grid would.
    constexpr float kMostSquaredOverflow = kLevelGap * kLevelGap * Grid::kWeights / 32;
    return (overflow_ * overflow_ > kMostSquaredOverflow) | (unmet > kMostUnmet * energy_);
  }

 private:
  using Levels = typename Grid::Levels;
  static constexpr float kLevelGap = kGap<Levels>;
  static constexpr float kMostGain = 4;
  static constexpr float kMostUnmet = Columns::kAreEqual ? 0.02F : 0.5F;
  // Sharpening begins where the change passes either of these, and is complete at twice as much.
  static constexpr float kSharpFromShareOfWeights = 0.014F;
  static constexpr float kSharpFromGaps = 0.15F;

  LORABAKE_INLINE void measure_group(const Block<Grid>& block, int group) {
    const F step = block.step(group);
    // Without a step, any change overflows.
    const F inverse_step = step == 0.0F ? splat(0x1p40F) : 1.0F / step;
    const F pivot = pivot_of(block);
    GroupSums& sums = sums_[group];
    F overflow = overflow_;
    for (int i = group * Grid::kGroupWeights; i < (group + 1) * Grid::kGroupWeights; ++i) {
      const F x = delta_[i] * inverse_step;
      const F level = block.level[i];
      const F reach = min(max(x, Levels::kLowest - level), Levels::kHighest - level);
      const F move = reach * columns_.willingness(i, abs(x) * (1 / kLevelGap));
      const F v = Block<Grid>::kHasMinimum ? level - pivot : level;
      const float w = columns_.weight(i);
      moves_[i] = move;
      overflow = max(overflow, abs(x - reach));
      sums.squares += x * x;
      sums.weighted_squares += w * x * x;
      sums.size += abs(x);
      sums.weighted_size += w * abs(x);
      sums.reachable += reach * x;
      sums.accepted += move * x;
      if constexpr (!Columns::kAreEqual) sums.accepted_heavy += columns_.heaviness(i) * move * x;
      sums.along += v * x;
      sums.weighted_along += w * v * x;
      sums.weighted_norm += w * v * v;
    }
    overflow_ = overflow;
    size_ += sums.size * abs(step);
    steps_ += abs(step);
    energy_ += sums.squares * step * step;
    weighted_energy_ += sums.weighted_squares * step * step;
    weights_energy_ += sums.weighted_norm * step * step;
  }

  // Grows the steps, and scales the moves to what is left. Returns the part of Σ change² that neither takes.
  LORABAKE_INLINE F share_out(Block<Grid>& block, const Draws& draws) {
    F rates[Grid::kGroups];
    F reliefs[Grid::kGroups] = {};
    F needed = {};
    F accepted = {};
    for (int group = 0; group < Grid::kGroups; ++group) {
      const GroupSums& sums = sums_[group];
      const F step = block.step(group);
      const F growth = grow_step(block, group, sums, draws);
      const F left = max(1.0F - growth * sums.along / sums.squares, F{});
      if constexpr (!Columns::kAreEqual) {
        // The step serves the heavy columns first, and they must not get their change a second time.
        reliefs[group] = clamp(1.0F - (1.0F - growth * sums.weighted_along / sums.weighted_squares) / left, 0, 1);
      }
      rates[group] = left * divide_or_zero(step, block.step(group));
      needed += left * step * step * sums.squares;
      accepted += left * step * step * (sums.accepted - reliefs[group] * sums.accepted_heavy);
    }
    const F gain = min(divide_or_zero(needed, accepted), splat(kMostGain));
    for (int group = 0, i = 0; group < Grid::kGroups; ++group) {
      const F rate = gain * rates[group];
      for (int n = 0; n < Grid::kGroupWeights; ++n, ++i) {
        moves_[i] *= Columns::kAreEqual ? rate : rate - rate * reliefs[group] * columns_.heaviness(i);
      }
    }
    return needed - gain * accepted;
  }

  // A light adapter acts through a few columns, and any bias among them shows. A heavier change brings so many moves
  // that their noise matters more.
  LORABAKE_INLINE F sharpness() const {
    const F share_of_weights = sqrt(divide_or_zero(weighted_energy_, weights_energy_));
    return clamp(max(share_of_weights * (1 / kSharpFromShareOfWeights), gaps() * (1 / kSharpFromGaps)) - 1.0F, 0, 1);
  }

  const F (&delta_)[Grid::kWeights];
  const Columns& columns_;
  GroupSums sums_[Grid::kGroups];
  F moves_[Grid::kWeights];  // each code's mean move, in steps
  F overflow_ = {};          // the furthest that a target lies beyond the end levels, in steps
  F size_ = {};              // Σ |change|
  F steps_ = {};             // Σ |step|, over the groups
  F energy_ = {};            // Σ change²
  F weighted_energy_ = {};   // Σ w·change²
  F weights_energy_ = {};    // Σ w·weight²
};

}  // namespace lorabake::LORABAKE_ISA
