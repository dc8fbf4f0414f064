#include "trainers/mlx_weights.h"

#include "base/pattern.h"
#include "base/text.h"
#include "quant/codec.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

constexpr const char* kFoldedModel = "falcon_h1";
constexpr const char* kQwenNorms = R"(.*(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm))";

Names kinds_of(const ModelTargets& model) {
  Names kinds = {model.layout().architecture};
  for (const ModelView& view : model.views()) kinds.push_back(view.model_type());
  return kinds;
}

// An expression for the norms to which MLX adds 1 in this model, or null.
const char* shifted_norms(const ModelTargets& model) {
  for (const std::string& kind : kinds_of(model)) {
    if (is_among(kind, {"qwen35", "qwen35moe", "qwen3next"})) return kQwenNorms;
    if (is_among(kind, {"step3p5", "step3p7"})) return "(?!.*vision).*norm.*";
  }
  return nullptr;
}

// MLX marks the files that it writes. Its own test is a convolution that is [channels, kernel, 1].
bool is_converted_by_mlx(const ModelTargets& model) {
  const auto is_its_convolution = [](const auto& entry) {
    const Shape& shape = entry.second.shape();
    return entry.first.ends_with("conv1d.weight") && shape.size() == 3 && shape[1] > 1 && shape[2] == 1;
  };
  return std::ranges::any_of(model.views(), [&](const ModelView& view) {
    return !view.is_gguf() &&
           (view.metadata["format"].text() == "mlx" || std::ranges::any_of(view.tensors, is_its_convolution));
  });
}

Tensor channels_first(const Tensor& weight, const Shape& wanted, const std::string& label) {
  Shape shape = weight.shape();
  Shape strides = strides_of(weight);
  for (Shape* axes : {&shape, &strides}) std::rotate(axes->begin() + 1, axes->end() - 1, axes->end());
  // With one channel, the order of the elements is the same.
  if (shape == wanted || weight.shape().back() == 1) return strided(weight, shape, strides);
  if (weight.shape() == wanted) return weight;  // no convolution
  throw Error(code::kShapeMismatch, cat(label, ": ", weight.name(), " is ", shape_text(weight.shape()),
                                        ", which in no known order of MLX's is the model's ", shape_text(wanted),
                                        ". Merge into the model as MLX converted it."));
}

Tensor less_one(const Tensor& norm) {
  std::vector<double> values;
  for (const double value : read_values(norm)) values.push_back(value - 1);
  return real_tensor(norm.name(), values, norm.shape());
}

}  // namespace

void check_not_folded(const ModelTargets& model, const std::string& label) {
  if (!is_among(kFoldedModel, kinds_of(model)) || is_converted_by_mlx(model)) return;
  throw Error(code::kUnsupported, cat(label, ": MLX multiplies the weights of ", kFoldedModel,
                                      " by constants as it loads them, and the adapter's change is one to those "
                                      "products. Merge into the model as MLX converted it, or with mlx_lm.fuse."));
}

bool names_folded_model(const std::string& declared_base) {
  return holds(replaced(lower_case(declared_base), "-", "_"), kFoldedModel);
}

void restore_whole_weights(Layers& layers, const ModelTargets& model, const std::string& label) {
  if (!model.is_given() || is_converted_by_mlx(model)) return;
  const char* shifted = shifted_norms(model);
  const bool is_doubtful =
      shifted == nullptr && model.layout().is_generic &&
      std::ranges::any_of(model.names(), [](const std::string& name) { return holds(name, ".linear_attn."); });
  for (Layer& layer : layers) {
    Tensor* weight = layer.parts.find("weight");
    const Target* target = weight != nullptr ? model.weight(layer.name) : nullptr;
    if (target == nullptr || target->shape.experts != 0) continue;
    if (weight->shape().size() > 2) {
      *weight = channels_first(*weight, target->shape.axes, label);
    } else if (weight->shape().size() == 1 && shifted != nullptr && pattern(shifted).fullmatch(layer.name)) {
      *weight = less_one(*weight);
    } else if (is_doubtful && pattern(kQwenNorms).fullmatch(layer.name)) {
      throw Error(code::kUnsupported,
                  cat(label, " holds ", weight->name(),
                      ", to which MLX adds 1 in some models with linear attention, and this model's architecture is "
                      "unknown. Merge into its folder, with its config.json, or with mlx_lm.fuse."));
    }
  }
}

}  // namespace lorabake::trainers
