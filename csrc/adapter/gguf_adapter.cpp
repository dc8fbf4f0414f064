// llama.cpp's adapter: for base tensor T, `T.lora_a [r, in]` and `T.lora_b [out, r]`, already in GGUF's row order,
// with one alpha in the metadata. The embedding is the exception: `lora_a [vocab, r]` and `lora_b [dim, r]`.

#include <cmath>
#include <cstring>

#include "adapter/adapter_data.h"
#include "base/limits.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

constexpr std::string_view kDownSuffix = ".lora_a";
constexpr std::string_view kUpSuffix = ".lora_b";

// A quantized tensor as F32. It is decoded as it is read, since it may be thirty times the size of its file.
class Decoded final : public Source {
 public:
  explicit Decoded(Tensor tensor)
      : Source(tensor.source()->label(), tensor.elements() * kValueBytes), tensor_(std::move(tensor)) {}

 protected:
  void read_within(int64_t offset, int64_t size, uint8_t* out) const override {
    const Range elements = {offset / kValueBytes, divide_up(offset + size, kValueBytes)};
    std::vector<float> values(elements.size());
    read_values(tensor_, elements, values.data());
    std::memcpy(out, reinterpret_cast<const uint8_t*>(values.data()) + offset % kValueBytes, size);
  }

 private:
  static constexpr int64_t kValueBytes = sizeof(float);

  Tensor tensor_;
};

Tensor transposed(const Tensor& tensor) {
  if (tensor.shape().size() != 2) return tensor;  // refused later, for its shape
  const Shape shape = {tensor.columns(), tensor.rows()};
  const Shape strides = {1, tensor.columns()};
  if (!tensor.type().is_blocked())
    return {tensor.name(), tensor.type(), shape, tensor.source(), tensor.offset(), strides};
  return {tensor.name(), type_named("F32"), shape, std::make_shared<Decoded>(tensor), 0, strides};
}

void check_mergeable(const Header& header) {
  const std::string& label = header.source->label();
  if (std::ranges::count(header.records, "adapter.alora.invocation_tokens", &Record::key) != 0) {
    throw Error(code::kUnsupported, label, " is an activated LoRA (aLoRA), which acts only after its invocation tokens",
                " and so has no static merge; load it at run time");
  }
  const auto* kind = header.metadata["adapter.type"].as<std::string>();
  if (kind != nullptr && *kind != "lora")
    throw Error(code::kUnsupported, label, " is an adapter of type ", kind->substr(0, limit::kName.most), ", not lora");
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
  if (architecture != nullptr) {
    limit::kName.check(std::ssize(*architecture), "the architecture's name in ", header.source->label());
  }

  adapter.tensors.reserve(header.tensors.size());
  for (const Tensor& tensor : header.tensors) {
    const bool is_up = tensor.name().ends_with(kUpSuffix);
    if (!is_up && !tensor.name().ends_with(kDownSuffix)) {
      adapter.tensors.push_back(tensor);
      continue;
    }
    const std::string module = tensor.name().substr(0, tensor.name().size() - kUpSuffix.size());
    const bool is_embedding = module.ends_with("token_embd.weight");
    const Tensor factor = is_embedding && is_up ? transposed(tensor) : tensor;
    adapter.tensors.push_back(factor.renamed(module + (is_up == is_embedding ? ".lora_A" : ".lora_B")));
    if (architecture != nullptr) adapter.architecture = *architecture;
    if (is_up && alpha != 0 && tensor.elements() > 0 && !tensor.shape().empty()) {
      adapter.scalings[module] = alpha / static_cast<double>(tensor.shape().back());
    }
  }
  return adapter;
}

}  // namespace lorabake
