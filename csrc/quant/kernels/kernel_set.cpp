// Compiled once for each instruction set, into the namespace that LORABAKE_ISA names.

#include "quant/kernels/kernels.h"

#include "quant/kernels/block_encoder.h"
#include "quant/kernels/float_codec.h"
#include "quant/kernels/integer_factors.h"
#include "quant/kernels/products.h"
#include "quant/kernels/row_squares.h"
#include "quant/rounding/quant_formats.h"

namespace lorabake::LORABAKE_ISA {
namespace {

template <class Format>
constexpr Codec floats(const char* type) noexcept {
  return {type, decode_floats<Format>, encode_floats<Format>, nullptr, kTakesProducts<Format>};
}

template <class QuantFormat>
constexpr Codec blocks(const char* type) noexcept {
  Codec codec = {type, decode_blocks<QuantFormat>, encode_blocks<QuantFormat>, nullptr, true};
  if constexpr (ScaledByExtremes<QuantFormat>) codec.quantize = quantize_blocks<QuantFormat>;
  if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kF16) {
    codec.can_grow = true;
    codec.row_squares = row_squares<QuantFormat>;
  }
  return codec;
}

constexpr Codec kCodecs[] = {
    floats<F32>("F32"),       floats<F16>("F16"),     floats<BF16>("BF16"),   floats<E4M3>("F8_E4M3"),
    floats<E5M2>("F8_E5M2"),  blocks<Q4_0>("Q4_0"),   blocks<Q4_1>("Q4_1"),   blocks<Q5_0>("Q5_0"),
    blocks<Q5_1>("Q5_1"),     blocks<Q8_0>("Q8_0"),   blocks<Q2_K>("Q2_K"),   blocks<Q3_K>("Q3_K"),
    blocks<Q4_K>("Q4_K"),     blocks<Q5_K>("Q5_K"),   blocks<Q6_K>("Q6_K"),   blocks<IQ4_NL>("IQ4_NL"),
    blocks<IQ4_XS>("IQ4_XS"), blocks<MXFP4>("MXFP4"), blocks<NVFP4>("NVFP4"),
};

#ifdef __AVX2__
constexpr IntegerKernels kIntegers = {multiply<IntegerProduct>, add_row_squares, add_column_squares, round_rows,
                                      round_panel};
constexpr const IntegerKernels* kIntegerKernels = &kIntegers;
#else
constexpr const IntegerKernels* kIntegerKernels = nullptr;
#endif

}  // namespace

extern const Kernels kKernels = {multiply<Product>,
                                 add_scaled,
                                 add_multiplied,
                                 dot,
                                 squared_norm_of_sum,
                                 result_sums,
                                 part_sums,
                                 mix,
                                 kIntegerKernels,
                                 kCodecs,
                                 sizeof(kCodecs) / sizeof(Codec)};

}  // namespace lorabake::LORABAKE_ISA
