#include "c_api/refusals.h"

#include <filesystem>

#include "base/os.h"

namespace lorabake::c_api {
namespace {

constexpr std::string_view kUseCommand = ". Merge it with the lorabake command";
constexpr std::string_view kUseLayout = ". Give the layout that `lorabake layout` writes for this model";

// After a layer's name: tensors which say that its stored values are not its weights.
constexpr std::string_view kScaleEndings[] = {
    ".scale",          ".scales",      ".scale_weight",        ".weight_scale",      ".weight_scale_inv",
    ".weight_scale_2", ".comfy_quant", ".weight_global_scale", ".weight_zero_point", ".pre_quant_scale",
    "_scale",          "_scale_inv"};
// A tied model stores no head, or a copy of the embedding, and only its config tells that from a head of its own.
constexpr std::string_view kVocabularyTables[] = {
    ".token_embd.weight", ".embed_tokens.weight", ".word_embeddings.weight", ".embeddings.weight", ".wte.weight",
    ".shared.weight",     ".embed_in.weight",     ".embed_out.weight",       ".lm_head.weight"};

// Such a config may describe scales under any name, or in another shard.
bool has_quantization_config(const std::string& path) {
  if (path.empty()) return false;
  constexpr int64_t kLargestConfig = 32 << 20;
  const std::filesystem::path beside = os::path_named(path).parent_path() / "config.json";
  if (std::error_code unreadable; !std::filesystem::is_regular_file(beside, unreadable)) return false;
  const std::shared_ptr<Source> file = Source::file(os::name_of(beside));
  if (file->size() > kLargestConfig) return true;  // for all we know
  std::string config(file->size(), '\0');
  file->read(0, file->size(), config.data());
  std::erase(config, '\0');  // which makes ASCII of UTF-16 and UTF-32
  return config.find("\"quantization_config\"") != std::string::npos;
}

std::string reason_in_metadata(const Value& metadata) {
  for (const auto& [key, value] : *metadata.as<Value::Object>()) {
    if (key.starts_with("prism.hadamard.")) {
      return " is stored in a rotated basis (prism.hadamard). Merge into the original model, and quantize that";
    }
    if (key == "_quantization_metadata") return text(" may be scaled or rotated (", key, ")", kUseCommand);
  }
  return {};
}

class Inspector {
 public:
  Inspector(const std::vector<Tensor>& tensors, const Value& metadata, const std::string& path, bool has_layout)
      : reason_for_matrices_(reason_in_metadata(metadata)), has_layout_(has_layout) {
    bool has_fp8 = false;
    for (const Tensor& tensor : tensors) {
      by_name_.emplace(tensor.name(), &tensor);
      has_fp8 |= is_fp8(tensor);
      has_conv1d_ |= tensor.name().ends_with(".c_attn.weight");
    }
    scales_fp8_ = has_fp8 && has_quantization_config(path);
  }

  // Empty if there is none. It follows the tensor's name.
  std::string reason(const Tensor& tensor) const {
    if (tensor.shape().size() < 2) return {};
    if (!reason_for_matrices_.empty()) return reason_for_matrices_;
    if (const Tensor* scale = scale_of(tensor)) return text(" is stored scaled, by ", scale->name(), kUseCommand);
    if (scales_fp8_ && is_fp8(tensor)) return text(" is scaled as the config.json beside it says", kUseCommand);
    if (has_layout_) return {};
    if (may_be_tied(tensor)) return text(" may be both the embedding and the output head", kUseLayout);
    if (may_be_transposed(tensor)) return text(" may be stored as [in, out], as GPT-2's layers are", kUseLayout);
    return {};
  }

 private:
  static bool is_fp8(const Tensor& tensor) { return tensor.type().name.starts_with("F8_"); }

  const Tensor* scale_of(const Tensor& tensor) const {
    const std::string& name = tensor.name();
    const std::string layer = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
    for (const std::string_view ending : kScaleEndings) {
      const auto found = by_name_.find((ending.front() == '.' ? layer : name) + std::string(ending));
      if (found != by_name_.end()) return found->second;
    }
    return nullptr;
  }

  bool may_be_tied(const Tensor& tensor) const {
    // llama.cpp always reads a head that is stored.
    if (tensor.name() == "token_embd.weight") return !by_name_.contains("output.weight");
    const std::string path = "." + tensor.name();
    return std::ranges::any_of(kVocabularyTables, [&](std::string_view table) { return path.ends_with(table); });
  }

  // Any other shape would show it.
  bool may_be_transposed(const Tensor& tensor) const {
    const bool is_conv1d = tensor.name().ends_with(".c_proj.weight") || tensor.name().ends_with(".q_attn.weight");
    return has_conv1d_ && is_conv1d && tensor.rows() == tensor.columns();
  }

  std::map<std::string_view, const Tensor*, std::less<>> by_name_;
  std::string reason_for_matrices_;
  bool has_layout_;
  bool has_conv1d_ = false;
  bool scales_fp8_ = false;
};

}  // namespace

std::map<std::string, std::string> refused_tensors(const std::vector<Tensor>& tensors, const Value& metadata,
                                                   const std::string& path, bool has_layout) {
  const Inspector inspector(tensors, metadata, path, has_layout);
  std::map<std::string, std::string> refusals;
  for (const Tensor& tensor : tensors) {
    if (const std::string reason = inspector.reason(tensor); !reason.empty()) {
      refusals.emplace(tensor.name(), tensor.name() + reason);
    }
  }
  return refusals;
}

}  // namespace lorabake::c_api
