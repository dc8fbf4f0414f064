// Compiled once for each instruction set, into the namespace that LORABAKE_ISA names. One weight to a lane.

#include "quant/kernels/hadamard.h"
#include "quant/kernels/layer.h"
#include "quant/rounding/float_formats.h"
#include "quant/rounding/rng.h"

namespace lorabake::LORABAKE_ISA {
namespace {

using Kind = Levels::Kind;

// Scales

float step_at(const ScaleGrid& grid, float scale) {
  return max(from_bits(bits_of(splat(scale)) & 0x7F800000U), splat(grid.least_normal))[0] * grid.relative_step;
}

float round_up(const ScaleGrid& grid, float scale) {
  const F wanted = max(splat(scale), splat(power_of_two(-126)));
  const float step = step_at(grid, wanted[0]);
  return min(ceil(wanted / step) * step, splat(grid.largest))[0];
}

float round_to_nearest(const ScaleGrid& grid, float scale) {
  const float step = step_at(grid, scale);
  return min(nearest(splat(scale / step)) * step, splat(grid.largest))[0];
}

float next_below(const ScaleGrid& grid, float scale) { return scale - step_at(grid, scale * (1 - 0x1p-24F)); }

// Codes

void unpack(const Nibbles& nibbles, const uint8_t* __restrict packed, uint8_t* __restrict codes, int64_t bytes) {
  const auto code_of = [low = nibbles.flips[0], high = nibbles.flips[1]](uint8_t nibble) -> uint8_t {
    return nibble ^ (nibble < 8 ? low : high);
  };
  const bool is_high_first = nibbles.is_high_first;
  for (int64_t i = 0; i < bytes; ++i) {
    const uint8_t low = code_of(packed[i] & 15U);
    const uint8_t high = code_of(packed[i] >> 4U);
    codes[2 * i] = is_high_first ? high : low;
    codes[2 * i + 1] = is_high_first ? low : high;
  }
}

void pack(const Nibbles& nibbles, const uint8_t* __restrict codes, uint8_t* __restrict packed, int64_t bytes) {
  const auto nibble_of = [low = nibbles.flips[0], high = nibbles.flips[1]](uint8_t code) -> uint8_t {
    return code ^ (static_cast<uint8_t>(code ^ low) < 8 ? low : high);
  };
  const bool is_high_first = nibbles.is_high_first;
  for (int64_t i = 0; i < bytes; ++i) {
    const unsigned first = nibble_of(codes[2 * i]);
    const unsigned second = nibble_of(codes[2 * i + 1]);
    packed[i] = is_high_first ? first << 4U | second : second << 4U | first;
  }
}

LORABAKE_INLINE U load_codes(const uint8_t* codes) { return load_widened<uint8_t>(codes); }
LORABAKE_INLINE void store_codes(uint8_t* to, U codes) { store_narrowed<uint8_t>(to, codes); }
LORABAKE_INLINE F integers_at(const uint8_t* codes) { return to_float(as_signed(load_codes(codes) << 24U) >> 24); }

LORABAKE_INLINE F scaled_entries(const Levels& levels, F entries, float block_scale) {
  const F product = entries * block_scale;
  return levels.are_whole ? clamp(nearest(product), levels.lowest, levels.highest) : product;
}

template <Kind LevelKind>
LORABAKE_INLINE F levels_at(const Levels& levels, const uint8_t* codes, float block_scale) {
  if constexpr (LevelKind == Kind::kInteger) return integers_at(codes);
  if constexpr (LevelKind == Kind::kE4M3) return E4M3::value_of(load_codes(codes)) * block_scale;
  F entries = {};
  for (int lane = 0; lane < kLanes; ++lane) entries[lane] = levels.codebook[codes[lane]];
  return scaled_entries(levels, entries, block_scale);
}

// Calls visit(first column, levels, lanes in use) along a row. Only integers can end within a vector.
template <Kind LevelKind, class Visit>
LORABAKE_INLINE void for_each_vector(const CodeRow& row, Visit visit) {
  const uint8_t* codes = row.codes;
  const int64_t count = row.count;
  int64_t column = 0;
  if constexpr (LevelKind == Kind::kInteger) {
    for (; column + kLanes <= count; column += kLanes) visit(column, integers_at(codes + column), kLanes);
    if (column == count) return;
    uint8_t rest[kLanes] = {};
    std::memcpy(rest, codes + column, count - column);
    visit(column, integers_at(rest), count - column);
  } else {
    for (const float* block_scale = row.block_scales; column < count; ++block_scale) {
      for (const int64_t end = column + row.block_weights; column < end; column += kLanes)
        visit(column, levels_at<LevelKind>(*row.levels, codes + column, *block_scale), kLanes);
    }
  }
}

LORABAKE_INLINE F load_some(const float* from, int64_t lanes) {
  if (lanes == kLanes) return load<F>(from);
  float some[kLanes] = {};
  std::memcpy(some, from, lanes * sizeof(float));
  return load<F>(some);
}

template <Kind LevelKind>
void decode_as(const CodeRow& row, float* weights) {
  for_each_vector<LevelKind>(row, [weights, scale = row.scale](int64_t column, F levels, int64_t lanes) {
    const F values = levels * scale;
    std::memcpy(weights + column, &values, lanes * sizeof(float));
  });
}

// Extents

LORABAKE_INLINE float greatest_lane(F value) {
  value = max(value, swap_lanes<1>(value));
  value = max(value, swap_lanes<2>(value));
  value = max(value, swap_lanes<4>(value));
  return max(value, swap_lanes<8>(value))[0];
}

class ExtentFinder {
 public:
  LORABAKE_INLINE void add(F weights, F change) {
    const F targets = weights + change;
    least_ = min(targets, least_);
    greatest_ = max(targets, greatest_);
    zeros_ += targets * 0.0F;
    changes_ |= bits_of(change);
  }

  LORABAKE_INLINE Extent result() const {
    return {-greatest_lane(-least_), greatest_lane(greatest_), !any(zeros_ != 0.0F), any(changes_ << 1U != 0U)};
  }

 private:
  F least_ = {};
  F greatest_ = {};
  F zeros_ = {};  // NaN once a target is not finite
  U changes_ = {};
};

template <Kind LevelKind>
Extent extent_as(const CodeRow& row, const float* change) {
  ExtentFinder finder;
  for_each_vector<LevelKind>(row, [&finder, change, scale = row.scale](int64_t column, F levels, int64_t lanes) {
    finder.add(levels * scale, load_some(change + column, lanes));
  });
  return finder.result();
}

// Rounding

// A row's way from its old scale to its new one, and its random numbers.
class Step {
 public:
  Step(const CodeRow& row, const RowRounding& rounding)
      : inverse_(rounding.new_scale >= power_of_two(-126) ? 1 / rounding.new_scale : 0),
        shift_((row.scale - rounding.new_scale) * inverse_),
        is_stochastic_(rounding.is_stochastic),
        seed_(rounding.seed),
        indices_(lane_numbers() + static_cast<uint32_t>(rounding.first_index)) {}

  // How far these levels are from their targets. Kept apart from the level, whose size would round its last bits away.
  LORABAKE_INLINE F distance(F levels, F change) const { return levels * shift_ + change * inverse_; }
  float rescaled(float block_scale) const { return block_scale + block_scale * shift_; }
  LORABAKE_INLINE F random(int64_t column) const { return is_stochastic_ ? rng(column).first() : splat(0.5F); }
  float random_for_block(int64_t column) const { return is_stochastic_ ? rng(column)[kScaleRngOffset][0] : 0.5F; }
  bool is_stochastic() const { return is_stochastic_; }

 private:
  LORABAKE_INLINE Rng rng(int64_t column) const { return {seed_, indices_ + static_cast<uint32_t>(column)}; }

  float inverse_;
  float shift_;
  bool is_stochastic_;
  uint64_t seed_;
  U indices_;
};

void round_integers(const CodeRow& row, const float* change, const RowRounding& rounding) {
  const Step step(row, rounding);
  uint8_t* codes = row.codes;
  const float lowest = row.levels->lowest;
  const float highest = row.levels->highest;
  for_each_vector<Kind::kInteger>(row, [&](int64_t column, F levels, int64_t lanes) {
    const F moves = floor(step.distance(levels, load_some(change + column, lanes)) + step.random(column));
    uint8_t rounded[kLanes];
    store_codes(rounded, as_unsigned(to_int(clamp(levels + moves, lowest, highest))));
    std::memcpy(codes + column, rounded, lanes);
  });
}

// Of one block's targets, in units of the row's new scale.
template <Kind LevelKind>
LORABAKE_INLINE Extent block_extent(const CodeRow& block, const float* change, const Step& step) {
  ExtentFinder finder;
  for_each_vector<LevelKind>(block, [&](int64_t column, F levels, int64_t /*lanes*/) {
    finder.add(levels, step.distance(levels, load<F>(change + column)));
  });
  return finder.result();
}

// A scale that grows by a power of two keeps the points of a float's grid, so it simply covers the block.
void round_e4m3_block(const CodeRow& block, const float* change, int64_t first, const Step& step,
                      const ScaleGrid& grid) {
  const Extent extent = block_extent<Kind::kE4M3>(block, change, step);
  if (!extent.is_changed) return;
  const float old_scale = *block.block_scales;
  const float needed = max(splat(extent.greatest), splat(-extent.least))[0] / E4M3::kMax;
  const float scale = needed > old_scale || 4 * needed <= old_scale ? round_up(grid, needed) : old_scale;
  for_each_vector<Kind::kE4M3>(block, [&](int64_t column, F levels, int64_t /*lanes*/) {
    const F weights = levels / scale;
    const F distance = step.distance(levels, load<F>(change + column)) / scale;
    const F sum = step.is_stochastic() ? E4M3::add_stochastically(weights, distance, step.random(first + column))
                                       : weights + distance;
    store_codes(block.codes + column, E4M3::nearest_bits(distance != 0.0F ? sum : weights));
  });
  *block.block_scales = scale;
}

// A block's new scale. A target beyond `low` or `high` is moved further out by `gain` times its excess.
struct BlockScale {
  float scale;
  float low = 0;
  float high = 0;
  float gain = 0;
};

// Most blocks have a code at the end of the range, and another scale moves all their weights. So the scale is itself
// rounded at random: the larger one is taken with a probability p, and the excess that the smaller cuts off counts
// 1/p times under it.
BlockScale choose_block_scale(const Levels& levels, const Extent& extent, float current, const ScaleGrid& grid,
                              float random, bool is_stochastic) {
  const float first = levels.codebook[0];
  const float last = levels.codebook[kCodebookSize - 1];
  const auto end_of = [&](float entry, float scale) { return scaled_entries(levels, splat(entry), scale)[0]; };
  const auto product_for = [&](float size) { return levels.are_whole ? ceil(splat(size))[0] - 0.49F : size; };
  const auto covers = [&](float scale) {
    return end_of(first, scale) <= extent.least && extent.greatest <= end_of(last, scale);
  };
  const bool is_too_wide = covers(current / 2);
  if (!is_too_wide && covers(current)) return {current};
  const float needed = max(splat(product_for(-extent.least) / -first), splat(product_for(extent.greatest) / last))[0];
  const float larger = round_up(grid, needed);
  if (is_too_wide) return {larger};
  // F32 scales have no gaps, but the whole levels under them do.
  const float smaller = larger < current * 1.125F ? current : next_below(grid, larger);
  const auto share = [&](float entry, float target) {
    const float excess = target - end_of(entry, smaller);
    return excess * entry > 0 ? excess / (end_of(entry, larger) - end_of(entry, smaller)) : 0;
  };
  const float chance = clamp(max(splat(share(first, extent.least)), splat(share(last, extent.greatest))), 0, 1)[0];
  if (random >= chance) return {smaller};
  return {larger, end_of(first, smaller), end_of(last, smaller), is_stochastic ? 1 / chance - 1 : 0};
}

void round_codebook_block(const CodeRow& block, const float* change, int64_t first, const Step& step,
                          const ScaleGrid& grid) {
  const Levels& levels = *block.levels;
  const Extent extent = block_extent<Kind::kCodebook>(block, change, step);
  if (!extent.is_changed) return;
  const BlockScale chosen =
      choose_block_scale(levels, extent, round_to_nearest(grid, step.rescaled(*block.block_scales)), grid,
                         step.random_for_block(first), step.is_stochastic());
  float ladder[kCodebookSize];
  for (int i = 0; i < kCodebookSize; i += kLanes)
    store(ladder + i, scaled_entries(levels, load<F>(levels.codebook + i), chosen.scale));
  for_each_vector<Kind::kCodebook>(block, [&](int64_t column, F old_levels, int64_t /*lanes*/) {
    F targets = old_levels + step.distance(old_levels, load<F>(change + column));
    targets += (targets - clamp(targets, chosen.low, chosen.high)) * chosen.gain;
    const F random = step.random(first + column);
    U codes = {};
    for (int i = 0; i + 1 < kCodebookSize; ++i)
      codes -= as_unsigned(targets - ladder[i] > random * (ladder[i + 1] - ladder[i]));
    // Two codes may share a level, as the two zeros do.
    const I stays = levels_at<Kind::kCodebook>(levels, block.codes + column, chosen.scale) == targets;
    store_codes(block.codes + column, stays ? load_codes(block.codes + column) : codes);
  });
  *block.block_scales = chosen.scale;
}

void round(const CodeRow& row, const float* change, const RowRounding& rounding) {
  if (row.levels->kind == Kind::kInteger) {
    round_integers(row, change, rounding);
    return;
  }
  const Step step(row, rounding);
  const auto round_block = row.levels->kind == Kind::kE4M3 ? round_e4m3_block : round_codebook_block;
  CodeRow block = row;
  block.count = row.block_weights;
  for (int64_t first = 0; first < row.count; first += block.count, block.codes += block.count, ++block.block_scales)
    round_block(block, change + first, first, step, rounding.block_grid);
}

void decode(const CodeRow& row, float* weights) {
  constexpr decltype(&decode) kByKind[] = {decode_as<Kind::kInteger>, decode_as<Kind::kE4M3>,
                                           decode_as<Kind::kCodebook>};
  kByKind[static_cast<int>(row.levels->kind)](row, weights);
}

Extent extent(const CodeRow& row, const float* change) {
  constexpr decltype(&extent) kByKind[] = {extent_as<Kind::kInteger>, extent_as<Kind::kE4M3>,
                                           extent_as<Kind::kCodebook>};
  return kByKind[static_cast<int>(row.levels->kind)](row, change);
}

}  // namespace

extern const LayerKernels kLayerKernels = {rotate, unpack, pack, decode, extent, round, round_up};

}  // namespace lorabake::LORABAKE_ISA
