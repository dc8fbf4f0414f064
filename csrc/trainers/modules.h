// An adapter's tensors, grouped by the layer that they change.
#pragma once

#include <optional>

#include "adapter/adapter_data.h"
#include "adapter/keys.h"
#include "base/by_name.h"
#include "base/names.h"
#include "tables/row.h"

namespace lorabake::trainers {

// The canonical suffixes of a LoRA's factors, and PEFT's spellings of them.
inline constexpr const char* kDown = "lora_down.weight";
inline constexpr const char* kUp = "lora_up.weight";
inline constexpr const char* kPeftDown = "lora_A.weight";
inline constexpr const char* kPeftUp = "lora_B.weight";
inline constexpr const char* kMagnitude = "lora_magnitude_vector";

// The module and the suffix, where a bare parameter's suffix is its last level, such as "weight".
std::pair<std::string, std::string> split_key(std::string_view name);
inline bool states_scale(std::string_view suffix) { return suffix == "alpha" || suffix == "scale"; }

// A row of lorabake_tables/trainers/algorithms.py.
struct Algorithm {
  Row row;
  std::string peft_type;
  Names ranked_factors;  // by canonical suffix
  Names whole_factors;
};
const std::vector<Algorithm>& peft_algorithms();

struct Pair {
  const Tensor& down;
  const Tensor& up;
};

// The tensors that change one layer.
struct Layer {
  std::string name;
  ByName<Tensor> parts = {};  // by canonical suffix; each keeps the file's own name
  std::optional<double> scale = {};
  // Only in PEFT's convention:
  int64_t depth = 0;                 // how many wrappers of the same module lie around this one
  bool is_attention_output = false;  // the `out_proj` inside a wrapped nn.MultiheadAttention
  bool is_saved_copy = false;        // its keys still have the level that `modules_to_save` adds

  const Tensor* get(std::string_view suffix) const { return parts.find(suffix); }
  bool has(std::string_view suffix) const { return parts.contains(suffix); }
  std::optional<Tensor> pop(std::string_view suffix);
  // The tensor is named with this spelling of its suffix.
  void put(const std::string& spelling, const Tensor& tensor);
  void rename(std::string new_name);

  std::string leaf() const { return last_level(name); }
  // Without PEFT's prefix: what a config's names and patterns are compared with.
  std::string path() const;
  // Null unless it is one with a scale.
  const Algorithm* algorithm() const;
  std::optional<int64_t> rank() const;
  // The factors of a linear layer's LoRA.
  std::optional<Pair> matrix_pair() const;
  // The factors [experts, r, in] and [experts, out, r], unless they could be a 1-D convolution's.
  std::optional<Pair> stack_pair() const;
  // Makes the pair give the transposed change: (B·A)ᵀ = Aᵀ·Bᵀ.
  void transpose_product();
};

using Layers = std::vector<Layer>;

Layers group_by_layer(const std::vector<Tensor>& tensors);
std::vector<Tensor> tensors_of(const Layers& layers);
AdapterData data_of(const std::string& name, const Layers& layers, const std::string& scale_source);

}  // namespace lorabake::trainers
