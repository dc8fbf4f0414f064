// llama.cpp's adapter: for base tensor T, `T.lora_a [r, in]` and `T.lora_b [out, r]`, already in GGUF's row order,
// with one alpha in the metadata. The embedding is the exception: `lora_a [vocab, r]` and `lora_b [dim, r]`.

#include <cmath>

#include "adapter/adapter_data.h"
#include "base/error.h"

namespace lorabake {
namespace {

constexpr std::string_view kDown = ".lora_a";
constexpr std::string_view kUp = ".lora_b";

Tensor transposed(const Tensor& tensor) {
  if (tensor.shape().size() != 2) return tensor;  // refused later, for its shape
  const Shape shape = {tensor.columns(), tensor.rows()};
  const Shape strides = {1, tensor.columns()};
  if (!tensor.type().is_blocked())
    return {tensor.name(), tensor.type(), shape, tensor.source(), tensor.offset(), strides};
  auto values = std::make_shared<std::vector<float>>(tensor.values());
  const auto source = Source::memory(values->data(), std::ssize(*values) * 4, values, tensor.source()->label());
  return {tensor.name(), type_named("F32"), shape, source, 0, strides};
}

void check_mergeable(const Header& header) {
  const std::string& label = header.source->label();
  if (std::ranges::count(header.records, "adapter.alora.invocation_tokens", &Record::key) != 0) {
    throw Error(code::kUnsupported, label, " is an activated LoRA (aLoRA), which acts only after its invocation tokens",
                " and so has no static merge; load it at run time");
  }
  const auto* kind = header.metadata["adapter.type"].as<std::string>();
  if (kind != nullptr && *kind != "lora")
    throw Error(code::kUnsupported, label, " is an adapter of type ", *kind, ", not lora");
}

double read_alpha(const Header& header) {
  const Value& declared = header.metadata["adapter.lora.alpha"];
  const double alpha = declared.is_null() ? 0 : declared.number().value_or(NAN);
  if (!std::isfinite(alpha))
    throw Error(code::kNotFinite, header.source->label(), ": adapter.lora.alpha is not a finite number");
  return alpha;
}

}  // namespace

AdapterData gguf_adapter(std::string name, const Header& header) {
  check_mergeable(header);
  const double alpha = read_alpha(header);
  AdapterData adapter = {std::move(name), {}, {}, "adapter.lora.alpha", {}};
  const auto* architecture = header.metadata["general.architecture"].as<std::string>();

  for (const Tensor& tensor : header.tensors) {
    const bool is_up = tensor.name().ends_with(kUp);
    if (!is_up && !tensor.name().ends_with(kDown)) {
      adapter.tensors.push_back(tensor);
      continue;
    }
    const std::string module = tensor.name().substr(0, tensor.name().size() - kUp.size());
    const bool is_embedding = module.ends_with("token_embd.weight");
    const Tensor factor = is_embedding && is_up ? transposed(tensor) : tensor;
    adapter.tensors.push_back(factor.renamed(module + (is_up == is_embedding ? ".lora_A" : ".lora_B")));
    if (architecture != nullptr) adapter.architecture = *architecture;
    if (is_up && alpha != 0 && tensor.elements() > 0 && !tensor.shape().empty()) {
      adapter.scales[module] = alpha / static_cast<double>(tensor.shape().back());
    }
  }
  return adapter;
}

}  // namespace lorabake
