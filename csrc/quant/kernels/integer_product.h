// Products of 16-bit integers, for the processors that make two in a lane as quickly as one of f32. Plain data only, as
// in kernels.h.
#pragma once

#include "quant/kernels/kernels.h"

namespace lorabake {

// As Product, but a word holds two neighbours along the rank, which counts those pairs. An entry is its sum times the
// units of its row and of its column.
struct IntegerProduct {
  const int32_t* left;
  const int32_t* panels;
  int64_t rank;
  const float* row_units;
  const float* column_units;  // to the end of the last panel
};

struct IntegerKernels {
  void (*multiply)(const IntegerProduct& product, Combine combine, float* out, int64_t stride, int64_t rows,
                   int64_t columns);
  // Round 2 · pairs values, or rows of a panel, to whole units, which must fit 16 bits.
  void (*round_row)(const float* values, float unit, int32_t* words, int64_t pairs);
  void (*round_panel)(const float* values, const float* units, int32_t* words, int64_t pairs);
};

// Those that go with `kernels()`, or null.
const IntegerKernels* integer_kernels();

}  // namespace lorabake
