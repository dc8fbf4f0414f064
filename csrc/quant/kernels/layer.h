// The loops over one row of a quantized layer (quant/quantized_layer.h). Plain data only, as in kernels.h.
#pragma once

#include <cstdint>

namespace lorabake {

// Rotation groups and blocks are multiples of this many weights, which is a whole number of vectors everywhere.
inline constexpr int64_t kLayerRun = 16;
inline constexpr int kCodebookSize = 16;

// The positive values of a float type that holds scales.
struct ScaleGrid {
  float least_normal;
  float relative_step;
  float largest;
};

// What a code stands for, in units of its row's scale.
struct Levels {
  enum class Kind : uint8_t {
    kInteger,   // the code itself, as a signed byte
    kE4M3,      // that float, times its block's scale
    kCodebook,  // its entry, times its block's scale
  };

  Kind kind;
  float lowest;  // of all levels, under any block's scale
  float highest;
  bool are_whole;                 // the product is rounded to an integer, and cut to that range
  float codebook[kCodebookSize];  // ascending, from below zero to above
};

// Two 4-bit codes in a byte. Unpacked, each is its nibble ^ `flips[the nibble's top bit]`.
struct Nibbles {
  bool is_high_first;
  uint8_t flips[2];
};

// weight = level × scale
struct CodeRow {
  const Levels* levels;
  uint8_t* codes;  // one byte each
  int64_t count;
  float scale;
  float* block_scales;  // null for integers
  int64_t block_weights;
};

// Of weight + change in a row, and zero.
struct Extent {
  float least;
  float greatest;
  bool is_finite;
  bool is_changed;
};

struct RowRounding {
  float new_scale;  // under which the levels reach every weight + change
  ScaleGrid block_grid;
  bool is_stochastic;
  // A random number depends on the seed and on its weight's index in the tensor, and on nothing else.
  uint64_t seed;
  int64_t first_index;
};

struct LayerKernels {
  // Multiplies each `group` values, a power of 4, by the Kronecker power of the 4 × 4 matrix that is −½ on its
  // anti-diagonal and ½ elsewhere. It is orthogonal, and its own inverse.
  void (*rotate)(float* values, int64_t count, int64_t group);
  void (*unpack)(const Nibbles& nibbles, const uint8_t* packed, uint8_t* codes, int64_t bytes);
  void (*pack)(const Nibbles& nibbles, const uint8_t* codes, uint8_t* packed, int64_t bytes);
  void (*decode)(const CodeRow& row, float* weights);
  Extent (*extent)(const CodeRow& row, const float* change);
  // Rounds the change into the codes and the blocks' scales.
  void (*round)(const CodeRow& row, const float* change, const RowRounding& rounding);
  // The least normal value that is at least `scale`, or else the largest.
  float (*round_up)(const ScaleGrid& grid, float scale);
};

const LayerKernels& layer_kernels();

}  // namespace lorabake
