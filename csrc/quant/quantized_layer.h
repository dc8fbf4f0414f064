// A weight that is stored as several tensors: codes, and the scales that give them values.
//
// The rest of the core sees `dequantized(layer)`, an F32 tensor that decodes whatever is read of it. Only the job that
// writes the layer's own format, and the estimates of rounding noise, ask for the layer behind it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "quant/layer_formats.h"

namespace lorabake {

// The values of a type that may hold scales; null for any other.
const ScaleGrid* find_scale_grid(const Type& type);

// A matrix of scales in a tensor. Without one, it is a single 1.
class ScaleMatrix {
 public:
  ScaleMatrix() = default;
  // `type` is what the tensor's bytes mean. The tensor has `stored_shape(…)`, or as many elements.
  ScaleMatrix(Tensor tensor, const Type& type, int64_t rows, int64_t columns, bool is_tiled);
  static Shape stored_shape(int64_t rows, int64_t columns, bool is_tiled);

  const std::optional<Tensor>& tensor() const { return tensor_; }
  const ScaleGrid& grid() const { return *find_scale_grid(*type_); }
  int64_t columns() const { return columns_; }
  // Whether one row stands for all of the weight's.
  bool is_shared() const { return rows_ == 1; }

  // The scales of these rows of the weight. Throws if one is negative or not finite.
  std::vector<float> read(Range rows) const;
  // Writes them, which are values of the type, into a copy of the tensor's bytes.
  void write(Range rows, const std::vector<float>& scales, uint8_t* bytes) const;
  ScaleMatrix snapshot() const;

 private:
  int64_t index_of(int64_t row, int64_t column) const;

  std::optional<Tensor> tensor_;
  const Type* type_ = &type_named("F32");
  int64_t rows_ = 1;
  int64_t columns_ = 1;
  bool is_tiled_ = false;
};

// Some rows of a layer, with one byte for each code.
struct LayerRows {
  Range rows;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<float> block_scales;
};

// weight = rotate(level(code, block's scale) × row's scale)
struct QuantizedLayer {
  const LayerFormat* format;
  Tensor codes;
  Levels levels;
  ScaleMatrix scales = {};
  ScaleMatrix block_scales = {};
  int64_t rotation_group = 0;  // 0: not rotated

  int64_t rows() const { return codes.rows(); }
  int64_t columns() const { return codes.columns() * (format->nibbles ? 2 : 1); }
  std::string label() const;
  std::vector<Tensor> scale_tensors() const;

  // `buffer` lends its memory to the codes.
  LayerRows read(Range wanted, std::vector<uint8_t> buffer = {}) const;
  CodeRow row_of(LayerRows& some, int64_t row) const;
  // The real values of all those rows.
  void decode(LayerRows& some, Range wanted, float* weights) const;
  // From real values to those that the codes hold, and back. `count` is a number of whole rows' values.
  void rotate(float* values, int64_t count) const;
  // The least distance between neighbouring values in each block, or row, in order.
  std::vector<float> least_steps() const;
};

Tensor dequantized(QuantizedLayer layer);
// Null unless the tensor is `dequantized`, under any name or shape. It lives as long as the tensor.
const QuantizedLayer* layer_behind(const Tensor& tensor);

// These see through to a layer's own tensors, and take any other tensor as it is.
const Tensor& stored_tensor(const Tensor& tensor);
const Tensor& stored_tensor(Tensor&& tensor) = delete;
double stored_bits(const Tensor& tensor);
Tensor stored_snapshot(const Tensor& tensor);
bool is_stored_alike(const Tensor& first, const Tensor& second);

}  // namespace lorabake
