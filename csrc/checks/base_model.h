// Whether a model as a whole can be the base of a merge, going by its metadata, its config and its tensors' names.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/tensor.h"
#include "formats/value.h"

namespace lorabake {

// What is known of a model apart from its tensors.
struct ModelInfo {
  std::string label;  // how messages name it
  bool is_gguf = false;
  Value metadata;  // GGUF key-values, or safetensors' `__metadata__`; null if the caller cannot give them
  Value config;    // config.json; null if there is none

  // In llama.cpp's words; empty if the metadata names none.
  std::string architecture() const;
};

using TensorList = std::vector<const Tensor*>;

// Why a change cannot be added to a model's weights.
struct ForeignScheme {
  Error error;
  bool spares_other_layers = false;  // the layers that the quantizer skipped hold their ordinary weights
};

// Whether over a third of these tensor names, by a sample, are an adapter's factors.
bool are_adapter_keys(const std::vector<std::string_view>& names);

// The refusal of an adapter that was given as the model.
Error adapter_given_as_model(const std::string& label);

// Throws that refusal if the model is an adapter.
void check_is_model(const ModelInfo& model, const TensorList& tensors);

// Finds rotated weights, and quantizers that pack them, such as GPTQ. The error is `unsupported`.
std::optional<ForeignScheme> find_foreign_scheme(const ModelInfo& model, const TensorList& tensors);

}  // namespace lorabake
