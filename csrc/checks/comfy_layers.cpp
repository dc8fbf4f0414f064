#include "checks/comfy_layers.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/limits.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

constexpr std::string_view kFp8Formats[] = {"float8_e4m3fn", "float8_e5m2"};
constexpr int64_t kDefaultRotationGroup = 256;

// Each step throws an Error whose message is a problem with the layer.
class LayerReader {
 public:
  LayerReader(const LayerFormat& format, const Tensor& weight, const Value& settings, const TensorLookup& find)
      : format_(format), settings_(settings), find_(find), layer_{&format, weight, format.levels} {}

  QuantizedLayer read() && {
    const Tensor& codes = layer_.codes;
    if (codes.type().name != format_.code_type || codes.shape().size() != 2 || codes.elements() == 0) {
      fail("it is ", codes.type().name, " ", shape_text(codes.shape()), ", and not a matrix of ", format_.code_type);
    }
    if (const Tensor* extra = find_(codes.name() + "_correction")) fail("it needs ", extra->name());
    check_shape();
    read_rotation();
    if (!format_.scale_suffix.empty()) read_scales();
    if (!format_.block_scale_suffix.empty()) read_block_scales();
    if (!format_.codebook_suffix.empty()) read_codebook();
    return std::move(layer_);
  }

 private:
  template <class... Parts>
  [[noreturn]] static void fail(const Parts&... parts) {
    throw Error(code::kUnsupported, parts...);
  }

  [[noreturn]] static void fail_on(const Tensor& tensor) {
    fail(tensor.name(), " is ", tensor.type().name, " ", shape_text(tensor.shape()), ", which does not fit it");
  }

  const Value& setting(std::string_view key) const {
    return settings_.contains(key) ? settings_[key] : settings_["params"][key];
  }

  // 0 if it is no size.
  int64_t size_setting(std::string_view key, int64_t otherwise) const {
    if (setting(key).is_null()) return otherwise;
    const auto* size = setting(key).as<int64_t>();
    return size != nullptr ? std::max<int64_t>(*size, 0) : 0;
  }

  const Tensor& companion(std::string_view suffix) const {
    const std::string name = layer_.codes.name() + std::string(suffix);
    const Tensor* found = find_(name);
    if (found == nullptr) fail(name, " is missing");
    return *found;
  }

  // Quantizers pad a matrix to whole blocks, and some record its true shape. A bias is never padded.
  void check_shape() const {
    const Value own = {Value::Array{{layer_.rows()}, {layer_.columns()}}};
    if (!setting("orig_shape").is_null() && setting("orig_shape") != own) fail("it is padded");
    const std::string& name = layer_.codes.name();
    const Tensor* bias = find_(name.substr(0, name.rfind('.')) + ".bias");
    if (bias != nullptr && bias->elements() < layer_.rows()) fail("it is padded");
  }

  void read_rotation() {
    const bool is_stated = setting("convrot").is_truthy();
    if (is_stated && format_.rotation == LayerFormat::Rotation::kNever) fail("it is also rotated (convrot)");
    if (!is_stated && format_.rotation != LayerFormat::Rotation::kAlways) return;
    const int64_t group = size_setting("convrot_groupsize", kDefaultRotationGroup);
    const auto bits = static_cast<uint64_t>(group);
    if (group < kLayerRun || !std::has_single_bit(bits) || std::countr_zero(bits) % 2 != 0 ||
        layer_.columns() % group != 0) {
      fail("its convrot_groupsize is not a power of 4, from 16, that divides its ", layer_.columns(), " columns");
    }
    layer_.rotation_group = group;
  }

  void read_scales() {
    const Tensor& scales = companion(format_.scale_suffix);
    const bool is_by_row = scales.elements() == layer_.rows() && scales.rows() == layer_.rows();
    const bool is_float = find_scale_grid(scales.type()) != nullptr && scales.type().block_bytes > 1;
    if (!is_float || (!is_by_row && scales.elements() != 1)) fail_on(scales);
    layer_.scales = ScaleMatrix(scales, scales.type(), scales.elements(), 1, false);
  }

  void read_block_scales() {
    const bool is_adjustable = !format_.codebook_suffix.empty();
    const int64_t block = is_adjustable ? size_setting("group_size", format_.block_weights) : format_.block_weights;
    if (block == 0 || block % kLayerRun != 0) fail("its group_size is not a multiple of ", kLayerRun);
    const Tensor& scales = companion(format_.block_scale_suffix);
    const Type& usual = type_named(format_.block_scale_type);
    const Type& type = scales.type().name == "U8" ? usual : scales.type();
    const int64_t blocks = layer_.columns() / block;
    const Shape shape = ScaleMatrix::stored_shape(layer_.rows(), blocks, format_.has_tiled_scales);
    // Wider codes, of 5 or 6 bits, show only in that the scales are too few.
    if ((&type != &usual && !(is_adjustable && type.name == "F32")) || layer_.columns() % block != 0 ||
        scales.shape() != shape) {
      fail_on(scales);
    }
    layer_.block_scales = ScaleMatrix(scales, type, layer_.rows(), blocks, format_.has_tiled_scales);
  }

  void read_codebook() {
    const Tensor* codebook = find_(layer_.codes.name() + std::string(format_.codebook_suffix));
    if (codebook == nullptr) return;
    if (codebook->elements() != kCodebookSize || !codebook->type().decodable) fail_on(*codebook);
    const std::vector<float> entries = read_values(*codebook);
    const float reach = layer_.block_scales.grid().largest;
    if (!std::ranges::all_of(entries, [](float entry) { return std::isfinite(entry); }) ||
        !std::ranges::is_sorted(entries) || entries.front() * reach > format_.levels.lowest ||
        entries.back() * reach < format_.levels.highest) {
      fail(codebook->name(), " does not ascend from well below zero to well above");
    }
    std::ranges::copy(entries, layer_.levels.codebook);
  }

  const LayerFormat& format_;
  const Value& settings_;
  const TensorLookup& find_;
  QuantizedLayer layer_;
};

}  // namespace

ComfyLayer read_comfy_layer(const Tensor& weight, const Value& settings, const TensorLookup& find) {
  const auto* stated = settings["format"].as<std::string>();
  const std::string name = stated != nullptr ? stated->substr(0, limit::kName.most) : "an unknown comfy_quant";
  const auto* format = std::ranges::find(kLayerFormats, name, &LayerFormat::name);
  if (format == std::end(kLayerFormats)) {
    const bool is_rotated = settings["convrot"].is_truthy() || settings["params"]["convrot"].is_truthy();
    if (!is_rotated && std::ranges::count(kFp8Formats, name) != 0) return {};
    return ComfyProblem{
        text("is quantized as ", name, is_rotated ? " and rotated (convrot)" : "", ", which lorabake cannot write")};
  }
  try {
    return LayerReader(*format, weight, settings, find).read();
  } catch (const Error& error) {
    if (error.code() != code::kUnsupported && error.code() != code::kInvalidArgument) throw;
    return ComfyProblem{text("is quantized as ", name, ", but ", error.what())};
  }
}

}  // namespace lorabake
