// Within a head of D rows, transformers has the two halves apart: its row j·D/2 + i is the interleaved row 2i + j.

#include "families/language/sizes.h"
#include "trainers/peft/steps.h"
#include "trainers/views.h"

namespace lorabake::trainers {
namespace {

using families::SizeError;

bool is_query_or_key(const Layer& layer) { return is_among(layer.leaf(), {"q_proj", "k_proj"}); }

families::Sizes sizes_of(const ModelTargets& model) {
  const auto own = std::ranges::find(model.views(), model.layout().architecture, &ModelView::gguf_architecture);
  const ModelView& view = own != model.views().end() ? *own : model.views().front();
  const std::string scope = view.gguf_architecture();
  return families::Sizes(scope.empty() ? view.text_config() : view.metadata, scope);
}

// Takes the rows as [heads, outer, inner], and returns a copy with them as [heads, inner, outer].
Tensor exchanged(const Tensor& tensor, int64_t heads, int64_t outer, int64_t inner) {
  Shape shape = tensor.shape();
  Shape strides = strides_of(tensor);
  const int64_t row = strides[0];
  shape[0] = outer;
  shape.insert(shape.begin(), {heads, inner});
  strides[0] = inner * row;
  strides.insert(strides.begin(), {outer * inner * row, row});
  return {tensor.name(), tensor.type(), tensor.shape(), strided(tensor, shape, strides).snapshot().source(), 0};
}

// The export has parted the halves of `lora_B` in every model, and those of DoRA's magnitudes in none.
void restore_rows(Layers& layers, bool was_trained_in_halves, const ModelTargets& model) {
  const families::Sizes sizes = sizes_of(model);
  for (Layer& layer : layers) {
    if (!is_query_or_key(layer) || model.weight(layer.name) == nullptr) continue;
    if (model.layout().architecture.empty()) throw SizeError("the model's architecture is unknown");
    const Tensor* tensor = layer.get(was_trained_in_halves ? kUp : kMagnitude);
    if (tensor == nullptr || tensor->shape().empty()) continue;
    const int64_t heads = layer.leaf() == "k_proj" ? sizes.key_heads() : sizes[families::size_key::kHeads];
    const int64_t half = families::divide(tensor->rows(), 2 * heads);
    if (was_trained_in_halves) {
      layer.put(kPeftUp, exchanged(*tensor, heads, 2, half));
    } else {
      layer.put(kMagnitude, exchanged(*tensor, heads, half, 2));
    }
  }
}

}  // namespace

std::optional<Row> possible_rope_exporter(const Layers& layers, const OpenedAdapter& adapter) {
  if (std::ranges::none_of(layers, is_query_or_key)) return std::nullopt;
  const Value::Object& fields = adapter.config.members();
  for (const Row& row : Trainers::all().rows) {
    if (!row["rope_export"]) continue;
    const Names first = row["rope_export"]["first_fields"].names();
    const bool begins_alike = std::ranges::mismatch(first, fields, {}, {}, &Member::key).in1 == first.end();
    if (adapter.trainers.includes(row) || (begins_alike && !adapter.config.contains("task_type"))) return row;
  }
  return std::nullopt;
}

void restore_rope_rows(Layers& layers, const PeftContext& context) {
  const std::optional<Row> exporter = possible_rope_exporter(layers, context.adapter);
  if (!exporter || !context.model.is_given()) return;
  const std::string& name = (*exporter)["name"].text();
  const bool was_trained_in_halves =
      (*exporter)["rope_export"]["trained_in_halves"].lists(context.model.layout().architecture);
  if (!context.adapter.trainers.includes(*exporter)) {
    if (!was_trained_in_halves) return;
    throw Error(code::kUnsupported,
                cat(context.config.label(), " looks like ", name,
                    "'s, whose export puts this model's rows of q_proj and k_proj in another order. If ", name,
                    R"( wrote it, add "trainer": ")", name, R"(" to it. If not, add "task_type": "CAUSAL_LM".)"));
  }
  try {
    restore_rows(layers, was_trained_in_halves, context.model);
  } catch (const SizeError& error) {
    throw Error(code::kUnsupported, cat(context.adapter.path, ": the order in which ", name,
                                        " saves the rows of q_proj and k_proj depends on the model, and ", error.what(),
                                        ". Merge into the model's folder, with its config.json."));
  }
}

}  // namespace lorabake::trainers
