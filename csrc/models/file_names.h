// What the names of a model's files and folders mean.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/names.h"

namespace lorabake {

inline constexpr const char* kIndexSuffix = ".safetensors.index.json";
// In the order in which transformers and diffusers look for them.
inline constexpr std::array kStandardWeights = {"model.safetensors", "model.safetensors.index.json",
                                                "diffusion_pytorch_model.safetensors.index.json",
                                                "diffusion_pytorch_model.safetensors"};
// The files that show what a folder holds.
inline constexpr std::array kAdapterConfigs = {"adapter_config.json", "lora_config.json"};
inline constexpr std::array kModelConfigs = {"config.json", "model_index.json"};

// Numbered files, PREFIX-00001-of-00003.gguf, which split GGUFs and safetensors shards share.
struct ShardNames {
  std::string prefix;
  int64_t length = 0;
  std::string suffix;

  static std::optional<ShardNames> parse(std::string_view name);
  std::string name(int64_t number) const;  // from 1
  Names names() const;
};

// Those of a folder's entries that may stand for its model: the first standard one, or else the files of the first
// kind that there are any of, each series by its first.
Names models_among(const Names& entries);
// The one that does, or an empty name. Throws for several, and for PyTorch's format.
std::string model_among(const std::string& folder, const Names& entries);
// Whether the folder would stand for other weights, or for several, once it has these files too.
bool would_open_otherwise(const std::string& folder, const Names& new_names);
// The refusal of a folder without a model.
Error no_model(const std::string& folder, const Names& entries);

// The repository's name, if this is the top folder of one in the hub's cache. Otherwise empty.
std::string cached_name(const std::string& folder);
// For people: without the extension and the part's number.
std::string model_name(const std::string& path);

}  // namespace lorabake
