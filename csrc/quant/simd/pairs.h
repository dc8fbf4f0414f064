// Two 16-bit integers in each lane, of which a register holds twice as many as floats. Every instruction set, and the
// single lane, gives the same bits.
#pragma once

#include "quant/simd/lanes.h"

namespace lorabake::LORABAKE_ISA {

// Its operators wrap around. The functions read it as signed, unless they say otherwise.
#ifdef LORABAKE_ONE_LANE
struct Pair {
  U bits;
};
#else
using Pair = uint16_t __attribute__((vector_size(4 * kLanes)));
#endif

LORABAKE_INLINE Pair as_pair(U bits) { return __builtin_bit_cast(Pair, bits); }
LORABAKE_INLINE U bits_of(Pair pair) { return __builtin_bit_cast(U, pair); }
LORABAKE_INLINE Pair splat_both(int value) { return as_pair(U{} + static_cast<uint16_t>(value) * 0x10001U); }

// For each half:
//   add_saturated(a, b)       a + b, clamped
//   add_magnitude(sum, a)     sum + |a|, unsigned and clamped
//   multiply_high(a, b)       ⌊a · b / 2^16⌋
//   multiply_rounded(a, b)    ⌊a · b / 2^15 + 1/2⌋
//   add_if_above(sum, a, b)   sum + 1 where a > b, unsigned
// `nearest_pair` rounds two floats and clamps them; NaN gives an end of the range, and so may what is past 2^31.
// A `PairDot` sums products of both halves in 32 bits.

#if defined(__SSE2__) && !defined(LORABAKE_ONE_LANE)

#if defined(__AVX512F__)
#define LORABAKE_X86(name) _mm512_##name
using Register = __m512i;
#elif defined(__AVX2__)
#define LORABAKE_X86(name) _mm256_##name
using Register = __m256i;
#else
#define LORABAKE_X86(name) _mm_##name
using Register = __m128i;
#endif
#define LORABAKE_PAIRWISE(name, a, b) \
  __builtin_bit_cast(Pair, LORABAKE_X86(name)(__builtin_bit_cast(Register, a), __builtin_bit_cast(Register, b)))

LORABAKE_INLINE Pair min(Pair a, Pair b) { return LORABAKE_PAIRWISE(min_epi16, a, b); }
LORABAKE_INLINE Pair max(Pair a, Pair b) { return LORABAKE_PAIRWISE(max_epi16, a, b); }
LORABAKE_INLINE Pair add_saturated(Pair a, Pair b) { return LORABAKE_PAIRWISE(adds_epi16, a, b); }
LORABAKE_INLINE Pair multiply_high(Pair a, Pair b) { return LORABAKE_PAIRWISE(mulhi_epi16, a, b); }

#ifdef __AVX2__
LORABAKE_INLINE Pair multiply_rounded(Pair a, Pair b) { return LORABAKE_PAIRWISE(mulhrs_epi16, a, b); }
LORABAKE_INLINE Pair add_magnitude(Pair sum, Pair a) {
  return LORABAKE_PAIRWISE(adds_epu16, sum, LORABAKE_X86(abs_epi16)(__builtin_bit_cast(Register, a)));
}
#else
LORABAKE_INLINE Pair multiply_rounded(Pair a, Pair b) {
  return (multiply_high(a, b) << 1U) + (((a * b >> 14U) + 1) >> 1U);
}
LORABAKE_INLINE Pair add_magnitude(Pair sum, Pair a) { return LORABAKE_PAIRWISE(adds_epu16, sum, max(a, -a)); }
#endif

LORABAKE_INLINE Pair nearest_pair(F first, F second) {
#if defined(__AVX512F__)
  const Pair apart = LORABAKE_PAIRWISE(packs_epi32, _mm512_maskz_cvtps_epi32(kEveryLane, first),
                                       _mm512_maskz_cvtps_epi32(kEveryLane, second));
#else
  const Pair apart =
      LORABAKE_PAIRWISE(packs_epi32, LORABAKE_X86(cvtps_epi32)(first), LORABAKE_X86(cvtps_epi32)(second));
#endif
#ifdef __AVX2__
  U order;  // of the bytes in each 16
  for (int lane = 0; lane < kLanes; ++lane) order[lane] = 0x09080100 + lane % 4 * 0x02020202;
  return LORABAKE_PAIRWISE(shuffle_epi8, apart, order);
#else
  return LORABAKE_PAIRWISE(unpacklo_epi16, apart, _mm_srli_si128(__builtin_bit_cast(Register, apart), 8));
#endif
}

class PairDot {
 public:
  LORABAKE_INLINE void add(Pair a, Pair b) {
#if defined(__AVX512F__)
    sum_ = __builtin_bit_cast(U, _mm512_dpwssd_epi32(__builtin_bit_cast(Register, sum_),
                                                     __builtin_bit_cast(Register, a), __builtin_bit_cast(Register, b)));
#else
    sum_ += bits_of(LORABAKE_PAIRWISE(madd_epi16, a, b));
#endif
  }
  LORABAKE_INLINE F total() const { return to_float(as_signed(sum_)); }

 private:
  U sum_ = {};
};

#undef LORABAKE_PAIRWISE
#undef LORABAKE_X86

#elif defined(__aarch64__) && !defined(LORABAKE_ONE_LANE)

LORABAKE_INLINE int16x8_t as_signed(Pair pair) { return __builtin_bit_cast(int16x8_t, pair); }
LORABAKE_INLINE Pair as_pair(int16x8_t halves) { return __builtin_bit_cast(Pair, halves); }

LORABAKE_INLINE Pair min(Pair a, Pair b) { return as_pair(vminq_s16(as_signed(a), as_signed(b))); }
LORABAKE_INLINE Pair max(Pair a, Pair b) { return as_pair(vmaxq_s16(as_signed(a), as_signed(b))); }
LORABAKE_INLINE Pair add_saturated(Pair a, Pair b) { return as_pair(vqaddq_s16(as_signed(a), as_signed(b))); }
LORABAKE_INLINE Pair add_magnitude(Pair sum, Pair a) { return vqaddq_u16(sum, as_pair(vabsq_s16(as_signed(a)))); }
LORABAKE_INLINE Pair multiply_high(Pair a, Pair b) {
  return as_pair(vshrq_n_s16(vqdmulhq_s16(as_signed(a), as_signed(b)), 1));
}
LORABAKE_INLINE Pair multiply_rounded(Pair a, Pair b) { return as_pair(vqrdmulhq_s16(as_signed(a), as_signed(b))); }

LORABAKE_INLINE Pair nearest_pair(F first, F second) {
  const auto rounded = [](F value) { return vcvtnq_s32_f32(vmaxnmq_f32(value, splat(-0x1p15F))); };
  const int16x8_t apart = vqmovn_high_s32(vqmovn_s32(rounded(first)), rounded(second));
  return as_pair(vzip1q_s16(apart, vextq_s16(apart, apart, 4)));
}

class PairDot {
 public:
  LORABAKE_INLINE void add(Pair a, Pair b) {
    low_ = vmlal_s16(low_, vget_low_s16(as_signed(a)), vget_low_s16(as_signed(b)));
    high_ = vmlal_high_s16(high_, as_signed(a), as_signed(b));
  }
  LORABAKE_INLINE F total() const { return vcvtq_f32_s32(vpaddq_s32(low_, high_)); }

 private:
  int32x4_t low_ = {};
  int32x4_t high_ = {};
};

#else

LORABAKE_INLINE I low_half(Pair pair) { return as_signed(bits_of(pair) << 16U) >> 16; }
LORABAKE_INLINE I high_half(Pair pair) { return as_signed(bits_of(pair)) >> 16; }
LORABAKE_INLINE Pair of_halves(I low, I high) {
  return as_pair((as_unsigned(low) & 0xFFFFU) | as_unsigned(high) << 16U);
}
LORABAKE_INLINE I at_most(I value, int most) { return value > most ? I{} + most : value; }

template <class Operation>
LORABAKE_INLINE Pair pairwise(Pair a, Pair b, Operation operation) {
  return of_halves(operation(low_half(a), low_half(b)), operation(high_half(a), high_half(b)));
}

LORABAKE_INLINE Pair min(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return x < y ? x : y; });
}
LORABAKE_INLINE Pair max(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return x > y ? x : y; });
}
LORABAKE_INLINE Pair add_saturated(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return -at_most(-at_most(x + y, 0x7FFF), 0x8000); });
}
LORABAKE_INLINE Pair add_magnitude(Pair sum, Pair a) {
  return pairwise(sum, a, [](I x, I y) { return at_most((x & 0xFFFF) + (y < 0 ? -y : y), 0xFFFF); });
}
LORABAKE_INLINE Pair multiply_high(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return x * y >> 16; });
}
LORABAKE_INLINE Pair multiply_rounded(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return (x * y + 0x4000) >> 15; });
}
LORABAKE_INLINE Pair nearest_pair(F first, F second) {
  return of_halves(to_int(nearest(clamp(first, -0x8000, 0x7FFF))), to_int(nearest(clamp(second, -0x8000, 0x7FFF))));
}

class PairDot {
 public:
  LORABAKE_INLINE void add(Pair a, Pair b) {
    sum_ += as_unsigned(low_half(a) * low_half(b)) + as_unsigned(high_half(a) * high_half(b));
  }
  LORABAKE_INLINE F total() const { return to_float(as_signed(sum_)); }

 private:
  U sum_ = {};
};

#endif

#ifdef LORABAKE_ONE_LANE
LORABAKE_INLINE Pair operator+(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return x + y; });
}
LORABAKE_INLINE Pair operator-(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return x - y; });
}
LORABAKE_INLINE Pair operator*(Pair a, Pair b) {
  return pairwise(a, b, [](I x, I y) { return x * y; });
}
LORABAKE_INLINE Pair operator>>(Pair a, uint32_t bits) {
  return pairwise(a, a, [bits](I x, I /*same*/) { return (x & 0xFFFF) >> bits; });
}
LORABAKE_INLINE Pair add_if_above(Pair sum, Pair a, Pair b) {
  return sum + pairwise(a, b, [](I x, I y) { return (x & 0xFFFF) > (y & 0xFFFF) ? 1 : 0; });
}
#else
LORABAKE_INLINE Pair add_if_above(Pair sum, Pair a, Pair b) { return a > b ? sum + 1 : sum; }
#endif

LORABAKE_INLINE Pair nearest_in_both(F value) { return nearest_pair(value, value); }

// Of the two halves.
LORABAKE_INLINE F sum_of(Pair pair) {
  PairDot dot;
  dot.add(pair, splat_both(1));
  return dot.total();
}

LORABAKE_INLINE F unsigned_sum_of(Pair pair) {
  return to_float(as_signed((bits_of(pair) & 0xFFFFU) + (bits_of(pair) >> 16U)));
}

}  // namespace lorabake::LORABAKE_ISA
