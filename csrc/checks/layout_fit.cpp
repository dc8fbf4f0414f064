#include "checks/layout_fit.h"

namespace lorabake {
namespace {

// A tied model stores no head, or a copy of the embedding, and only its config tells that from a head of its own.
constexpr std::string_view kVocabularyTables[] = {
    ".token_embd.weight", ".embed_tokens.weight", ".word_embeddings.weight", ".embeddings.weight", ".wte.weight",
    ".shared.weight",     ".embed_in.weight",     ".embed_out.weight",       ".lm_head.weight"};

bool may_be_tied(const Tensor& tensor, bool has_gguf_head) {
  if (tensor.name() == "token_embd.weight") return !has_gguf_head;  // llama.cpp always reads a head that is stored
  const std::string path = "." + tensor.name();
  return std::ranges::any_of(kVocabularyTables, [&](std::string_view table) { return path.ends_with(table); });
}

// GPT-2's Conv1D layers are stored as [in, out]. In any but a square one, the shape shows it.
bool is_square_conv1d(const Tensor& tensor) {
  const bool has_name = tensor.name().ends_with(".c_proj.weight") || tensor.name().ends_with(".q_attn.weight");
  return has_name && tensor.rows() == tensor.columns();
}

// The number of weights that the layout places in each of this role's tensors. A double, since it may be of any size.
std::map<std::string_view, double> placed_sizes(const Layout& layout, const std::string& role) {
  std::map<std::string_view, double> sizes;
  for (const Component& component : layout.components) {
    if (component.role != role) continue;
    for (const Target& target : component.targets) {
      for (const Placement& placement : target.placements) {
        double& size = sizes[placement.tensor];
        size = std::max(size, static_cast<double>(placement.rows.stored.end) * static_cast<double>(placement.width));
      }
    }
  }
  return sizes;
}

}  // namespace

// A smaller model's placements would fit within a larger one's tensors, and land on the wrong weights. But a layout
// places each tensor whole under its own name, so it shows their sizes.
void check_layout_fits(const Layout& layout, const std::string& label, const ModelInfo& model,
                       const TensorList& tensors, const std::string& role) {
  const auto misfit = [&](const auto&... why) {
    return Error(code::kWrongModel, label, " is the layout of another model than ", model.label, ": ", why...);
  };
  const bool is_only_model = std::ranges::all_of(
      layout.components, [&](const Component& each) { return each.role == role || !each.absent_flag.empty(); });
  const std::string architecture = model.architecture();
  if (is_only_model && !architecture.empty() && !layout.architecture.empty() && architecture != layout.architecture) {
    throw misfit("it is for ", layout.architecture, ", not ", architecture);
  }
  const std::map<std::string_view, double> sizes = placed_sizes(layout, role);
  for (const Tensor* tensor : tensors) {
    const auto size = sizes.find(tensor->name());
    if (size != sizes.end() && size->second != static_cast<double>(tensor->elements())) {
      throw misfit("it has another size for ", tensor->name(), " than ", shape_text(tensor->shape()));
    }
  }
}

std::map<std::string, Error> refusals_without_layout(const TensorList& tensors) {
  bool has_gguf_head = false;
  bool is_gpt2 = false;
  for (const Tensor* tensor : tensors) {
    has_gguf_head |= tensor->name() == "output.weight";
    is_gpt2 |= tensor->name().ends_with(".c_attn.weight");
  }
  std::map<std::string, Error> refusals;
  for (const Tensor* tensor : tensors) {
    const auto refuse = [&](std::string_view why) {
      refusals.emplace(tensor->name(), Error(code::kUnsupported, tensor->name(), why).with(remedy::kGiveLayout));
    };
    if (tensor->shape().size() < 2) continue;
    if (may_be_tied(*tensor, has_gguf_head)) refuse(" may be both the embedding and the output head.");
    if (is_gpt2 && is_square_conv1d(*tensor)) refuse(" may be stored as [in, out], as GPT-2's layers are.");
  }
  return refusals;
}

}  // namespace lorabake
