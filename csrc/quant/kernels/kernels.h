// The hot loops, behind a table that is filled once for each instruction set.
//
// This header is compiled with every set's flags, so it holds plain data only: an inline function here could be
// linked in its AVX-512 form and then called on a processor without it.
#pragma once

#include <cstdint>

namespace lorabake {

// The right-hand factor of a product is packed as [panel][rank][kPanelColumns], padded with zeros.
inline constexpr int64_t kPanelColumns = 32;

// left[rows][rank] · panels
struct Product {
  const float* left;
  const float* panels;
  int64_t rank;
};

// The same in 16-bit integers. A word holds two neighbours along the rank, which counts those pairs. An entry is its
// sum times the units of its row and of its panel.
struct IntegerProduct {
  const int32_t* left;
  const int32_t* panels;
  int64_t rank;
  const float* row_units;
  const float* panel_units;
};

// Up to this rank, a codec that `takes_products` multiplies the change out itself, and so never stores it row by row.
// It reads rows of `left` four words at a time, and so up to kFactorPadding past the last.
inline constexpr int64_t kMaxFusedRank = 128;
inline constexpr int64_t kFactorPadding = 3;

// What a product does to the values that are there.
enum class Combine : uint8_t { kReplace, kAdd, kMultiply };

// kAutoUnamplified is no user's choice: the encoder takes it for kAuto, as quant/rounding/scale_update.h explains.
enum class Rounding : uint8_t { kAuto, kNearest, kStochastic, kAutoUnamplified };

// Rows of stored weights, and the change to round into them.
struct EncodeArgs {
  uint8_t* data;       // updated in place; weights and blocks whose change is zero keep their bytes
  int64_t row_bytes;   // from one row of `data` to the next
  const float* delta;  // [rows][columns]
  int64_t rows;
  int64_t columns;  // a whole number of blocks
  // A weight's random number depends on the seed and on its index in the tensor, and on nothing else.
  uint64_t seed;
  int64_t first_index;
  int64_t row_stride;       // in weights, from one row's first index to the next
  const float* importance;  // [columns], 1 for the tensor's average column; or null
  // Blocks take all but kNearest, which is quantize(); floats take kNearest or kStochastic.
  Rounding rounding;
  const Product* product = nullptr;  // in place of `delta`
  // [rows][blocks], if the codec `can_grow`: each block is first multiplied by 1 + this, and `delta` is what remains.
  const float* growth = nullptr;
  const IntegerProduct* integer_product = nullptr;  // in place of `delta`
  const uint8_t* source = nullptr;                  // the old weights, if they are not at `data`; laid out like it
};

// Decodes rows of a type to f32, and rounds a change into them.
struct Codec {
  const char* type;
  void (*decode)(const uint8_t* data, int64_t row_bytes, float* values, int64_t rows, int64_t columns);
  bool (*encode)(const EncodeArgs& args);  // false if a result is not finite in this type
  // Gives the bytes of ggml's quantizer, sooner; or null. False as above.
  bool (*quantize)(const float* values, uint8_t* data, int64_t count);
  bool takes_products;
  bool can_grow = false;  // its blocks have a fine scale
  // If so: Σ (weight + change)² in each row. Nothing is rounded or written.
  void (*row_squares)(const EncodeArgs& args, float* squares) = nullptr;
};

// Of a change, how far the weights moved, and the difference of the two.
struct ChangeSums {
  float intended;  // Σ change²
  float achieved;  // Σ change · moved
  float variance;  // Σ (change · error)²
};

struct ResultSums {
  ChangeSums change;
  float weight_squares;
  float error_squares;
};

struct IntegerKernels {
  void (*multiply)(const IntegerProduct& product, Combine combine, float* out, int64_t stride, int64_t rows,
                   int64_t columns);
  // Add to one sum for each row of left[rows][rank], or for each column of a panel.
  void (*add_row_squares)(const float* left, int64_t rows, int64_t rank, float* sums);
  void (*add_column_squares)(const float* panel, int64_t rank, float* sums);
  // Round to whole units, which must fit 16 bits. Rows of `words` are `stride` apart.
  void (*round_rows)(const float* left, int64_t rows, int64_t rank, const float* units, int32_t* words, int64_t stride);
  void (*round_panel)(const float* panel, int64_t rank, float unit, int32_t* words);
};

struct Kernels {
  // Into out[rows][columns], `stride` apart.
  void (*multiply)(const Product& product, Combine combine, float* out, int64_t stride, int64_t rows, int64_t columns);
  void (*add_scaled)(float* out, const float* values, float factor, int64_t count);
  void (*add_multiplied)(float* out, const float* first, const float* second, int64_t count);
  float (*dot)(const float* first, const float* second, int64_t count);
  // Σ (first + second)²
  float (*squared_norm_of_sum)(const float* first, const float* second, int64_t count);
  // Turns `merged` into how far the weights moved.
  ResultSums (*result_sums)(const float* weights, const float* change, float* merged, int64_t count);
  // For a `part` of that change.
  ChangeSums (*part_sums)(const float* part, const float* change, const float* moved, int64_t count);
  // out = out_factor · out + factor · values
  void (*mix)(float* out, float out_factor, const float* values, float factor, int64_t count);
  const IntegerKernels* integers;  // null unless they make two products as quickly as one of f32
  const Codec* codecs;
  int codec_count;
};

// The kernels of the best instruction set that this processor has.
const Kernels& kernels();
// The names of the sets that this processor can run, best first; null past the last.
const char* kernel_set_name(int index);

}  // namespace lorabake
