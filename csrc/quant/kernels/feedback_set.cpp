// Compiled once for each instruction set, into the namespace that LORABAKE_ISA names.

#include "quant/kernels/feedback.h"

#include "quant/kernels/feedback_quants.h"
#include "quant/kernels/feedback_scales.h"

namespace lorabake::LORABAKE_ISA {
namespace {

template <class QuantFormat>
void round_band(const HessianFactors& hessian, const FeedbackBand& band) {
  constexpr BlockShape kShape = {QuantFormat::kWeights, QuantFormat::kSubBlockWeights};
  choose_quants(hessian, band, kShape, round_shifted<typename QuantFormat::Quants>);
  // The scales of MXFP4 and NVFP4 are too coarse to refit.
  if constexpr (QuantFormat::kScaleFormat == ScaleFormat::kF16) {
    ScaleRules rules = {Block<QuantFormat>::kHasMinimum, 0, 0};
    if constexpr (Block<QuantFormat>::kHasSubScales) {
      rules.least_sub_scale = QuantFormat::ScaleQuants::kMin;
      rules.greatest_sub_scale = QuantFormat::ScaleQuants::kMax;
    }
    refit_scales(hessian, band, kShape, rules);
  }
}

template <class QuantFormat>
constexpr FeedbackCodec codec(const char* type) noexcept {
  return {type, QuantFormat::kSubBlockWeights, unpack_rows<QuantFormat>, round_band<QuantFormat>,
          pack_rows<QuantFormat>};
}

constexpr FeedbackCodec kCodecs[] = {
    codec<Q4_0>("Q4_0"),     codec<Q4_1>("Q4_1"),     codec<Q5_0>("Q5_0"),   codec<Q5_1>("Q5_1"),   codec<Q8_0>("Q8_0"),
    codec<Q2_K>("Q2_K"),     codec<Q3_K>("Q3_K"),     codec<Q4_K>("Q4_K"),   codec<Q5_K>("Q5_K"),   codec<Q6_K>("Q6_K"),
    codec<IQ4_NL>("IQ4_NL"), codec<IQ4_XS>("IQ4_XS"), codec<MXFP4>("MXFP4"), codec<NVFP4>("NVFP4"),
};

}  // namespace

extern const FeedbackKernels kFeedbackKernels = {kCodecs, sizeof(kCodecs) / sizeof(FeedbackCodec)};

}  // namespace lorabake::LORABAKE_ISA
