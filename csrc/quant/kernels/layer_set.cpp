// Compiled once for each instruction set, into the namespace that LORABAKE_ISA names. One weight to a lane.

#include "quant/kernels/hadamard.h"
#include "quant/kernels/layer.h"
#include "quant/rounding/float_formats.h"
#include "quant/rounding/rng.h"
#include "quant/simd/table.h"

namespace lorabake::LORABAKE_ISA {
namespace {

using Kind = Levels::Kind;

// Scales

LORABAKE_INLINE F step_at(const ScaleGrid& grid, F scale) {
  return max(from_bits(bits_of(scale) & 0x7F800000U), splat(grid.least_normal)) * grid.relative_step;
}

LORABAKE_INLINE F rounded_up(const ScaleGrid& grid, F scale) {
  const F wanted = max(scale, splat(power_of_two(-126)));
  const F step = step_at(grid, wanted);
  return min(ceil(wanted / step) * step, splat(grid.largest));
}

float round_up(const ScaleGrid& grid, float scale) { return rounded_up(grid, splat(scale))[0]; }

LORABAKE_INLINE F rounded_to_nearest(const ScaleGrid& grid, F scale) {
  const F step = step_at(grid, scale);
  return min(nearest(scale / step) * step, splat(grid.largest));
}

LORABAKE_INLINE F next_below(const ScaleGrid& grid, F scale) { return scale - step_at(grid, scale * (1 - 0x1p-24F)); }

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

LORABAKE_INLINE F scaled_entries(const Levels& levels, F entries, F block_scale) {
  const F product = entries * block_scale;
  return levels.are_whole ? clamp(nearest(product), levels.lowest, levels.highest) : product;
}

template <Kind LevelKind>
LORABAKE_INLINE F levels_at(const Levels& levels, const uint8_t* codes, float block_scale) {
  if constexpr (LevelKind == Kind::kInteger) return integers_at(codes);
  if constexpr (LevelKind == Kind::kE4M3) return E4M3::value_of(load_codes(codes)) * block_scale;
  return scaled_entries(levels, look_up(levels.codebook, load_codes(codes)), splat(block_scale));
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
  F rescaled(F block_scale) const { return block_scale + block_scale * shift_; }
  LORABAKE_INLINE F random(int64_t column) const { return is_stochastic_ ? rng(column).first() : splat(0.5F); }
  // For the blocks from this column on.
  LORABAKE_INLINE F random_for_blocks(int64_t column, int64_t block_weights) const {
    const U firsts =
        lane_numbers() * static_cast<uint32_t>(block_weights) + static_cast<uint32_t>(indices_[0] + column);
    return is_stochastic_ ? Rng(seed_, firsts)[kScaleRngOffset] : splat(0.5F);
  }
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

// Up to kLanes blocks of a row. What is known of each lies in a lane of its own, so their scales are chosen together.
template <Kind LevelKind>
class Blocks {
 public:
  LORABAKE_INLINE Blocks(const CodeRow& row, const float* change, int64_t first, const Step& step)
      : row_(row), change_(change), first_(first) {
    const int64_t left = (row.count - first) / row.block_weights;
    count_ = left < kLanes ? static_cast<int>(left) : kLanes;
    F lowests[kLanes];
    F greatests[kLanes];
    F largest_changes[kLanes];
    for (int block = 0; block < count_; ++block) {
      F low = {};
      F high = {};
      F largest = {};
      for_each_of(block, [&](int64_t /*column*/, F levels, F own) {
        const F targets = levels + step.distance(levels, own);
        low = max(-targets, low);
        high = max(targets, high);
        largest = max(abs(step.distance(levels, own)), largest);
      });
      lowests[block] = low;
      greatests[block] = high;
      largest_changes[block] = largest;
    }
    least = -greatest_of_each(lowests);
    greatest = greatest_of_each(greatests);
    is_changed_ = greatest_of_each(largest_changes) > 0.0F;
    scales = load_some(row.block_scales + first / row.block_weights, count_);
  }

  // Calls round(block) for those that change, and then stores their new scales.
  template <class Round>
  LORABAKE_INLINE void round_each(F new_scales, const Round& round) const {
    for (int block = 0; block < count_; ++block) {
      if (is_changed_[block] != 0) round(block);
    }
    const F stored = is_changed_ ? new_scales : scales;
    std::memcpy(row_.block_scales + first_ / row_.block_weights, &stored, count_ * sizeof(float));
  }

  // Calls visit(column, levels, change) along a block.
  template <class Visit>
  LORABAKE_INLINE void for_each_of(int block, const Visit& visit) const {
    const int64_t start = first_ + block * row_.block_weights;
    const float scale = old_scales_[block];
    for (int64_t column = start; column < start + row_.block_weights; column += kLanes)
      visit(column, levels_at<LevelKind>(*row_.levels, row_.codes + column, scale), load<F>(change_ + column));
  }

  // Of the targets and zero, in units of the row's new scale.
  F least;
  F greatest;
  F scales;

 private:
  LORABAKE_INLINE F greatest_of_each(const F (&vectors)[kLanes]) const {
    F turned[kLanes];
    rows_to_lanes(vectors, sizeof(F), count_, turned, sizeof(F));
#pragma GCC unroll 16
    for (int i = kLanes - 1; i > 0; --i) turned[i / 2] = max(turned[i / 2], turned[i]);
    return turned[0];
  }

  const CodeRow row_;
  const float* change_;
  int64_t first_;
  const float* old_scales_ = row_.block_scales + first_ / row_.block_weights;
  int count_;
  I is_changed_;
};

// A scale that grows by a power of two keeps the points of a float's grid, so it simply covers the block.
void round_e4m3_blocks(const CodeRow& row, const float* change, int64_t first, const Step& given,
                       const ScaleGrid& grid) {
  const Step step = given;  // or every store might change it
  const Blocks<Kind::kE4M3> blocks(row, change, first, step);
  const F needed = max(blocks.greatest, -blocks.least) / E4M3::kMax;
  const F scales =
      ((needed > blocks.scales) | (4 * needed <= blocks.scales)) ? rounded_up(grid, needed) : blocks.scales;
  const F inverses = 1.0F / scales;
  blocks.round_each(scales, [&, codes = row.codes](int block) {
    blocks.for_each_of(block, [&, inverse = inverses[block]](int64_t column, F levels, F own) {
      const F weights = levels * inverse;
      const F distance = step.distance(levels, own) * inverse;
      const F sum =
          step.is_stochastic() ? E4M3::add_stochastically(weights, distance, step.random(column)) : weights + distance;
      store_codes(codes + column, E4M3::nearest_bits(distance != 0.0F ? sum : weights));
    });
  });
}

// Some blocks' new scales. A target beyond `low` or `high` is moved further out by `gain` times its excess.
struct BlockScales {
  F scale;
  F low;
  F high;
  F gain;
};

// Most blocks have a code at the end of the range, and another scale moves all their weights. So the scale is itself
// rounded at random: the larger one is taken with a probability p, and the excess that the smaller cuts off counts
// 1/p times under it.
LORABAKE_INLINE BlockScales choose_block_scales(const Levels& levels, F least, F greatest, F current,
                                                const ScaleGrid& grid, F random, bool is_stochastic) {
  const float first = levels.codebook[0];
  const float last = levels.codebook[kCodebookSize - 1];
  const auto end_of = [&](float entry, F scale) { return scaled_entries(levels, splat(entry), scale); };
  const auto product_for = [&](F size) { return levels.are_whole ? ceil(size) - 0.49F : size; };
  const auto covers = [&](F scale) { return (end_of(first, scale) <= least) & (greatest <= end_of(last, scale)); };
  const I is_too_wide = covers(current / 2);
  const I is_too_narrow = ~covers(current) & ~is_too_wide;
  const F larger = rounded_up(grid, max(product_for(-least) / -first, product_for(greatest) / last));
  // F32 scales have no gaps, but the whole levels under them do.
  const F smaller = larger < current * 1.125F ? current : next_below(grid, larger);
  const auto share = [&](float entry, F target) {
    const F excess = target - end_of(entry, smaller);
    return excess * entry > 0.0F ? excess / (end_of(entry, larger) - end_of(entry, smaller)) : F{};
  };
  const F chance = clamp(max(share(first, least), share(last, greatest)), 0, 1);
  const I grows = is_too_narrow & (random < chance);
  return {(is_too_wide | grows) ? larger : (is_too_narrow ? smaller : current), grows ? end_of(first, smaller) : F{},
          grows ? end_of(last, smaller) : F{}, is_stochastic ? (grows ? 1.0F / chance - 1.0F : F{}) : F{}};
}

void round_codebook_blocks(const CodeRow& row, const float* change, int64_t first, const Step& given,
                           const ScaleGrid& grid) {
  static_assert(kCodebookSize == kTableSize);
  const Step step = given;  // or every store might change them
  const Levels levels = *row.levels;
  const Blocks<Kind::kCodebook> blocks(row, change, first, step);
  const BlockScales chosen =
      choose_block_scales(levels, blocks.least, blocks.greatest, rounded_to_nearest(grid, step.rescaled(blocks.scales)),
                          grid, step.random_for_blocks(first, row.block_weights), step.is_stochastic());
  blocks.round_each(chosen.scale, [&, codes = row.codes](int block) {
    float ladder[kCodebookSize];
    for (int i = 0; i < kCodebookSize; i += kLanes)
      store(ladder + i, scaled_entries(levels, load<F>(levels.codebook + i), splat(chosen.scale[block])));
    blocks.for_each_of(block, [&](int64_t column, F old_levels, F own) {
      F targets = old_levels + step.distance(old_levels, own);
      targets += (targets - clamp(targets, chosen.low[block], chosen.high[block])) * chosen.gain[block];
      U lower = last_passed(ladder, [targets](F level) { return targets > level; });
      lower = lower == kCodebookSize - 1U ? lower - 1U : lower;
      const F below = look_up(ladder, lower);
      const I goes_up = targets - below > step.random(column) * (look_up(ladder, lower + 1U) - below);
      // Two codes may share a level, as the two zeros do.
      const U old = load_codes(codes + column);
      store_codes(codes + column, look_up(ladder, old) == targets ? old : (goes_up ? lower + 1U : lower));
    });
  });
}

void round(const CodeRow& row, const float* change, const RowRounding& rounding) {
  if (row.levels->kind == Kind::kInteger) {
    round_integers(row, change, rounding);
    return;
  }
  const Step step(row, rounding);
  const auto round_blocks = row.levels->kind == Kind::kE4M3 ? round_e4m3_blocks : round_codebook_blocks;
  for (int64_t first = 0; first < row.count; first += kLanes * row.block_weights)
    round_blocks(row, change, first, step, rounding.block_grid);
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
