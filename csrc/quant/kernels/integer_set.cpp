// Compiled for AVX2 and for AVX-512 with VNNI, into the namespace that LORABAKE_ISA names.

#include "quant/kernels/integer_product.h"
#include "quant/kernels/products.h"

namespace lorabake::LORABAKE_ISA {

template <>
struct Arithmetic<IntegerProduct> {
  using Vector = I;

  LORABAKE_INLINE static I multiply_add(I sums, int32_t left, I right) {
#ifdef __AVX512VNNI__
    return __builtin_bit_cast(I, _mm512_dpwssd_epi32(__builtin_bit_cast(__m512i, sums), _mm512_set1_epi32(left),
                                                     __builtin_bit_cast(__m512i, right)));
#else
    return sums + __builtin_bit_cast(I, _mm256_madd_epi16(_mm256_set1_epi32(left), __builtin_bit_cast(__m256i, right)));
#endif
  }

  LORABAKE_INLINE static F values_of(I sums, const IntegerProduct& product, int64_t row, int64_t column) {
    return to_float(sums) * product.row_units[row] * load<F>(product.column_units + column);
  }
};

namespace {

void round_row(const float* __restrict values, float unit, int32_t* __restrict words, int64_t pairs) {
  const float inverse = 1 / unit;
  const auto rounded = [&](int64_t k) {
    return static_cast<uint32_t>(static_cast<int32_t>(__builtin_rintf(values[k] * inverse)));
  };
  for (int64_t pair = 0; pair < pairs; ++pair)
    words[pair] = static_cast<int32_t>((rounded(2 * pair) & 0xFFFFU) | rounded(2 * pair + 1) << 16U);
}

void round_panel(const float* values, const float* units, int32_t* words, int64_t pairs) {
  for (int64_t column = 0; column < kPanelColumns; column += kLanes) {
    const F inverse = 1.0F / load<F>(units + column);
    const auto rounded = [&](int64_t k) {
      return as_unsigned(to_int(nearest(load<F>(values + k * kPanelColumns + column) * inverse)));
    };
    for (int64_t pair = 0; pair < pairs; ++pair)
      store(words + pair * kPanelColumns + column, (rounded(2 * pair) & 0xFFFFU) | rounded(2 * pair + 1) << 16U);
  }
}

}  // namespace

extern const IntegerKernels kIntegerKernels = {multiply<IntegerProduct>, round_row, round_panel};

}  // namespace lorabake::LORABAKE_ISA
