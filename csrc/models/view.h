// A model's names, shapes and metadata, wherever its bytes lie, and what kind of model they show it to be.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/by_name.h"
#include "base/names.h"
#include "checks/weight_scales.h"

namespace lorabake {

// A role is a model's place in a run. A model that is given alone has the main one.
namespace role {
inline constexpr const char* kMain = "model";
inline constexpr const char* kDenoiser = "diffusion_model";
inline constexpr const char* kHighNoise = "high_noise_diffusion_model";
inline constexpr const char* kLlm = "llm";  // a language model that serves as text encoder
inline constexpr const char* kMmproj = "mmproj";
inline constexpr std::array kEncoders = {"clip_l", "clip_g", "t5xxl"};
inline constexpr std::array kAll = {kMain,        kDenoiser,    kHighNoise, kEncoders[0],
                                    kEncoders[1], kEncoders[2], kLlm,       kMmproj};
}  // namespace role

inline constexpr const char* kArchitectureKey = "general.architecture";
inline constexpr const char* kGgufEmbedding = "token_embd.weight";
inline constexpr const char* kGgufHead = "output.weight";
inline constexpr std::array kTokenTables = {kGgufEmbedding, kGgufHead};
// Of the denoiser in an all-in-one checkpoint. Converters add it or strip it.
inline constexpr const char* kDenoiserPrefix = "model.diffusion_model.";
// The fields of config.json under which a multimodal model nests its language model's own.
inline constexpr std::array kTextConfigs = {"text_config", "llm_config", "lm_config", "decoder"};

using Shapes = ByName<Shape>;

// Arrays that come with a GGUF's metadata are kGguf.
enum class ModelFormat : uint8_t { kGguf, kSafetensors, kMemory };

enum class ModelKind : uint8_t {
  kLlamaCpp,      // has the tensor names, and so the row orders, of llama.cpp's converter
  kTransformers,  // a checkpoint of that library, given as a model and not as a pipeline's text encoder
  kOther,         // denoisers, text encoders, GGUF files in a trainer's names, and whatever is unknown
};

// One model, with its shards or splits taken together.
struct ModelView {
  std::string role;
  std::string label;  // how messages name it
  ModelFormat format = ModelFormat::kMemory;
  ByName<Tensor> tensors = {};
  Value metadata = {};     // GGUF key-values, or safetensors' `__metadata__`
  Value config = {};       // config.json, where there is one
  bool is_folder = false;  // its config can be rewritten, so it can be untied or grow its vocabulary

  bool is_gguf() const { return format == ModelFormat::kGguf; }
  // Whose conventions the tensors follow. Names decide, since other programs write GGUF and its keys too.
  ModelKind kind() const;
  // These three are empty where there is none. The first is whichever program's, the second only of that kind.
  std::string gguf_architecture() const;
  std::string llama_cpp_architecture() const;
  const std::string& model_type() const { return config["model_type"].text(); }
  // The config of the language model, which a multimodal model nests in its own.
  Value text_config() const;
  // The shapes before ComfyUI-GGUF cut tensors into rows of 256 for the K-quants; otherwise the stored ones.
  Shapes original_shapes() const;

  ModelInfo info() const { return {label, is_gguf(), metadata, config}; }
  TensorList tensor_list() const;
  // Refers to the view.
  WeightScales scales() const;
};

using Views = std::vector<ModelView>;

// ComfyUI's quantized layers are codes, with their scales in other tensors, and often rotated. Binding sees each as an
// F32 tensor of its real values, which is decoded as it is read.
struct QuantizedLayers {
  std::vector<Tensor> dequantized;
  std::vector<std::pair<std::string, Error>> unreadable;  // by name. Even such a layer's shape may not be the weight's
};
QuantizedLayers quantized_layers(const ModelView& view);

}  // namespace lorabake
