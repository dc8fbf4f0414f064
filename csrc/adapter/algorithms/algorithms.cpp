#include "adapter/algorithms/algorithms.h"

namespace lorabake {
namespace {

struct Unmergeable {
  std::string_view suffix;
  std::string_view reason;
};

constexpr Unmergeable kUnmergeable[] = {
    {"q_layer", "T-LoRA cannot be merged, as its initial factors are not in the file"},
    {"bias_indices", "LyCORIS's sparse residual is not supported; extract the adapter again without it"},
    {"factor_scale", "its factors are scaled fp8, which is not supported; use the 16-bit version of the adapter"},
    {"oft_blocks.0", "kohya's OFT for Flux, with rotations for each part of a layer, is not supported"},
    {"boft_R", "PEFT's BOFT is not supported; merge it with PEFT"},
    {"lora_diag", "KaSA rewrites the base by SVD and cannot be merged from this file; merge it with PEFT"},
};

}  // namespace

std::vector<Patch> recognise(Module& module) {
  for (const auto& [suffix, reason] : kUnmergeable) {
    if (module.has(suffix)) throw Error(code::kUnsupported, reason);
  }
  std::vector<Patch> patches;
  for (const Recogniser recogniser : kRecognisers) recogniser(module, patches);
  if (patches.empty()) throw Error(code::kIncompleteAdapter, "the factors that it belongs to are missing");
  module.take("alpha");  // trainers write one beside patches that have no scaling, too
  module.check_all_taken();
  for (Patch& patch : patches) patch.stored_values = module.stored_values();
  return patches;
}

}  // namespace lorabake
