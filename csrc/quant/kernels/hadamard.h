// The fast transform behind LayerKernels::rotate: one pass for each factor of the Kronecker power.
#pragma once

#include "quant/kernels/layer.h"
#include "quant/simd/load_store.h"

namespace lorabake::LORABAKE_ISA {

inline constexpr int kRunVectors = kLayerRun / kLanes;

// Twice the factor that mixes values Stride apart: x[i] + x[i ^ Stride] + x[i ^ 2 Stride] − x[i ^ 3 Stride].
template <int Stride>
LORABAKE_INLINE void mix_within_run(F (&run)[kRunVectors]) {
  F differences[kRunVectors];
  F sums[kRunVectors];
  for (int i = 0; i < kRunVectors; ++i) {
    const F other = swap_lanes<Stride>(run[i ^ (Stride / kLanes)]);
    sums[i] = run[i] + other;
    differences[i] = run[i] - other;
  }
  for (int i = 0; i < kRunVectors; ++i)
    run[i] = sums[i] + swap_lanes<2 * Stride>(differences[i ^ (2 * Stride / kLanes)]);
}

inline void rotate_group(float* values, int64_t group) {
  for (float* first = values; first < values + group; first += kLayerRun) {
    F run[kRunVectors];
    for (int64_t i = 0; i < kRunVectors; ++i) run[i] = load<F>(first + i * kLanes) * 0.25F;
    mix_within_run<1>(run);
    mix_within_run<4>(run);
    for (int64_t i = 0; i < kRunVectors; ++i) store(first + i * kLanes, run[i]);
  }
  for (int64_t stride = kLayerRun; stride < group; stride *= 4) {
    for (float* first = values; first < values + group; first += 4 * stride) {
      for (float* at = first; at < first + stride; at += kLanes) {
        F four[4];
        for (int i = 0; i < 4; ++i) four[i] = load<F>(at + i * stride);
        const F half_sum = ((four[0] + four[1]) + (four[2] + four[3])) * 0.5F;
        for (int i = 0; i < 4; ++i) store(at + i * stride, half_sum - four[3 - i]);
      }
    }
  }
}

inline void rotate(float* values, int64_t count, int64_t group) {
  for (int64_t first = 0; first < count; first += group) rotate_group(values + first, group);
}

}  // namespace lorabake::LORABAKE_ISA
