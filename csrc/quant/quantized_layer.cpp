#include "quant/quantized_layer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

constexpr std::string_view kExponentType = "F8_E8M0";
constexpr uint32_t kMantissaBits = 23;

constexpr std::pair<std::string_view, ScaleGrid> kScaleGrids[] = {
    {"F32", {0x1p-126F, 0x1p-23F, std::numeric_limits<float>::max()}},
    {"BF16", {0x1p-126F, 0x1p-7F, 0x1.fep127F}},
    {"F16", {0x1p-14F, 0x1p-10F, 65504}},
    {"F8_E4M3", {0x1p-6F, 0x1p-3F, 448}},
    {kExponentType, {0x1p-126F, 1, 0x1p127F}},
};

constexpr int64_t kTileRows = 128;
constexpr int64_t kTileColumns = 4;
constexpr int64_t kTileInterleave = 32;  // rows this far apart lie side by side

class DequantizingSource final : public Source {
 public:
  explicit DequantizingSource(QuantizedLayer layer)
      : Source(layer.codes.source()->label(), layer.rows() * layer.columns() * int64_t{sizeof(float)}),
        layer_(std::move(layer)) {}

  const QuantizedLayer& layer() const { return layer_; }
  void check_unchanged() const override { layer_.codes.source()->check_unchanged(); }

 private:
  void read_within(int64_t offset, int64_t size, uint8_t* out) const override {
    const int64_t row_bytes = layer_.columns() * int64_t{sizeof(float)};
    const Range wanted = {offset, offset + size};
    LayerRows some = layer_.read({offset / row_bytes, divide_up(wanted.end, row_bytes)});
    std::vector<float> weights(layer_.columns());
    for (int64_t row = some.rows.begin; row < some.rows.end; ++row) {
      layer_.decode(some, {row, row + 1}, weights.data());
      const Range part = Range{row, row + 1}.scaled(row_bytes).intersect(wanted);
      std::memcpy(out + (part.begin - offset), reinterpret_cast<uint8_t*>(weights.data()) + part.begin % row_bytes,
                  part.size());
    }
  }

  QuantizedLayer layer_;
};

}  // namespace

const ScaleGrid* find_scale_grid(const Type& type) {
  for (const auto& [name, grid] : kScaleGrids) {
    if (name == type.name) return &grid;
  }
  return nullptr;
}

ScaleMatrix::ScaleMatrix(Tensor tensor, const Type& type, int64_t rows, int64_t columns, bool is_tiled)
    : tensor_(std::move(tensor)), type_(&type), rows_(rows), columns_(columns), is_tiled_(is_tiled) {}

Shape ScaleMatrix::stored_shape(int64_t rows, int64_t columns, bool is_tiled) {
  if (!is_tiled) return {rows, columns};
  return {Range{0, rows}.aligned(kTileRows).end, Range{0, columns}.aligned(kTileColumns).end};
}

int64_t ScaleMatrix::index_of(int64_t row, int64_t column) const {
  if (!is_tiled_) return (is_shared() ? 0 : row * columns_) + column;
  const int64_t tile = row / kTileRows * divide_up(columns_, kTileColumns) + column / kTileColumns;
  const int64_t place = row % kTileInterleave * (kTileRows / kTileInterleave) + row % kTileRows / kTileInterleave;
  return (tile * kTileRows + place) * kTileColumns + column % kTileColumns;
}

std::vector<float> ScaleMatrix::read(Range rows) const {
  std::vector<float> scales(rows.size() * columns_, 1);
  if (!tensor_ || rows.empty()) return scales;
  const Range whole = rows.aligned(is_tiled_ ? kTileRows : 1);
  const Range elements = {index_of(whole.begin, 0), index_of(whole.end - 1, columns_ - 1) + 1};
  const int64_t size = type_->block_bytes;
  std::vector<uint8_t> stored(elements.size() * size);
  tensor_->read_bytes(elements, stored.data());
  std::vector<uint8_t> ordered(scales.size() * size);
  uint8_t* next = ordered.data();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < columns_; column += kTileColumns) {
      const int64_t bytes = std::min(kTileColumns, columns_ - column) * size;
      next = std::copy_n(&stored[(index_of(row, column) - elements.begin) * size], bytes, next);
    }
  }
  if (type_->name == kExponentType) {
    std::ranges::transform(ordered, scales.begin(),
                           [](uint32_t code) { return std::bit_cast<float>(code << kMantissaBits); });
  } else {
    lorabake::decode(*type_, ordered.data(), scales.data(), std::ssize(scales));
  }
  if (!std::ranges::all_of(scales, [](float scale) { return scale >= 0 && std::isfinite(scale); })) {
    throw Error(code::kNotFinite, tensor_->source()->label(), ": ", tensor_->name(),
                " holds a scale that is negative, NaN or infinite; the model is damaged");
  }
  return scales;
}

void ScaleMatrix::write(Range rows, const std::vector<float>& scales, uint8_t* bytes) const {
  const int64_t size = type_->block_bytes;
  std::vector<uint8_t> ordered(scales.size() * size);
  if (type_->name == kExponentType) {
    std::ranges::transform(scales, ordered.begin(),
                           [](float scale) { return std::bit_cast<uint32_t>(scale) >> kMantissaBits; });
  } else {
    find_codec(*type_)->encode(
        {ordered.data(), 0, scales.data(), 1, std::ssize(scales), 0, 0, 0, nullptr, Rounding::kNearest});
  }
  const uint8_t* next = ordered.data();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < columns_; column += kTileColumns) {
      const int64_t count = std::min(kTileColumns, columns_ - column) * size;
      std::copy_n(next, count, bytes + index_of(row, column) * size);
      next += count;
    }
  }
}

ScaleMatrix ScaleMatrix::snapshot() const {
  ScaleMatrix result = *this;
  if (tensor_) result.tensor_ = tensor_->snapshot();
  return result;
}

std::string QuantizedLayer::label() const {
  const bool says_rotation = rotation_group != 0 && format->rotation == LayerFormat::Rotation::kIfStated;
  return text(format->label, says_rotation ? "_CONVROT" : "");
}

std::vector<Tensor> QuantizedLayer::scale_tensors() const {
  std::vector<Tensor> tensors;
  for (const ScaleMatrix* matrix : {&scales, &block_scales}) {
    if (const std::optional<Tensor>& tensor = matrix->tensor()) tensors.push_back(*tensor);
  }
  return tensors;
}

LayerRows QuantizedLayer::read(Range wanted, std::vector<uint8_t> buffer) const {
  LayerRows some = {wanted, std::move(buffer), scales.read(wanted), block_scales.read(wanted)};
  some.codes.resize(wanted.size() * columns());
  const Range bytes = wanted.scaled(codes.columns());
  if (!format->nibbles) {
    codes.read_bytes(bytes, some.codes.data());
    return some;
  }
  std::vector<uint8_t> packed(bytes.size());
  codes.read_bytes(bytes, packed.data());
  layer_kernels().unpack(*format->nibbles, packed.data(), some.codes.data(), bytes.size());
  return some;
}

CodeRow QuantizedLayer::row_of(LayerRows& some, int64_t row) const {
  const int64_t index = row - some.rows.begin;
  return {&levels,
          &some.codes[index * columns()],
          columns(),
          some.scales[index],
          &some.block_scales[index * block_scales.columns()],
          columns() / block_scales.columns()};
}

void QuantizedLayer::decode(LayerRows& some, Range wanted, float* weights) const {
  for (int64_t row = wanted.begin; row < wanted.end; ++row, weights += columns()) {
    layer_kernels().decode(row_of(some, row), weights);
    rotate(weights, columns());
  }
}

void QuantizedLayer::rotate(float* values, int64_t count) const {
  if (rotation_group != 0) layer_kernels().rotate(values, count, rotation_group);
}

std::vector<float> QuantizedLayer::least_steps() const {
  const float mean_step = (levels.codebook[kCodebookSize - 1] - levels.codebook[0]) / (kCodebookSize - 1);
  const float unit = format->codebook_suffix.empty() ? format->least_step : mean_step;
  const std::vector<float> by_row = scales.read({0, rows()});
  std::vector<float> steps = block_scales.read({0, rows()});
  for (int64_t i = 0; i < std::ssize(steps); ++i) steps[i] *= unit * by_row[i / block_scales.columns()];
  return steps;
}

Tensor dequantized(QuantizedLayer layer) {
  std::string name = layer.codes.name();
  Shape shape = {layer.rows(), layer.columns()};
  return {std::move(name), type_named("F32"), std::move(shape), std::make_shared<DequantizingSource>(std::move(layer)),
          0};
}

const QuantizedLayer* layer_behind(const Tensor& tensor) {
  const auto* source = dynamic_cast<const DequantizingSource*>(tensor.source().get());
  return source != nullptr ? &source->layer() : nullptr;
}

const Tensor& stored_tensor(const Tensor& tensor) {
  const QuantizedLayer* layer = layer_behind(tensor);
  return layer != nullptr ? layer->codes : tensor;
}

double stored_bits(const Tensor& tensor) {
  const QuantizedLayer* layer = layer_behind(tensor);
  return stored_tensor(tensor).type().bits() / (layer != nullptr && layer->format->nibbles ? 2 : 1);
}

Tensor stored_snapshot(const Tensor& tensor) {
  const QuantizedLayer* layer = layer_behind(tensor);
  if (layer == nullptr) return tensor.snapshot();
  return dequantized({layer->format, layer->codes.snapshot(), layer->levels, layer->scales.snapshot(),
                      layer->block_scales.snapshot(), layer->rotation_group});
}

bool is_stored_alike(const Tensor& first, const Tensor& second) {
  const QuantizedLayer* one = layer_behind(first);
  const QuantizedLayer* other = layer_behind(second);
  if (one == nullptr || other == nullptr) return one == other && same_bytes(first, second);
  return one->format == other->format && one->rotation_group == other->rotation_group &&
         std::ranges::equal(one->levels.codebook, other->levels.codebook) &&
         std::ranges::equal(one->scale_tensors(), other->scale_tensors(), same_bytes) &&
         same_bytes(one->codes, other->codes);
}

}  // namespace lorabake
