// Binding adapters to a model, and the lists that result.

#include <cmath>

#include "base/text.h"
#include "c_api/handles.h"
#include "c_api/wording.h"
#include "checks/weight_scales.h"
#include "merge/encoder.h"
#include "quant/codec.h"

namespace lorabake::c_api {
namespace {

Rounding read_rounding(int32_t given) {
  constexpr Rounding kByNumber[] = {Rounding::kAuto, Rounding::kNearest, Rounding::kStochastic};
  if (given < 0 || given >= std::ssize(kByNumber)) throw Error(code::kInvalidArgument, given, " is not a rounding");
  return kByNumber[given];
}

// Throws unless the adapter changes the model, and all of its keys land or may be skipped.
void check_fit(const std::string& adapter, const Binding& binding, const lorabake_model& model, bool skips_unmatched) {
  // Keys for another of the layout's models are merged when the app binds the adapter to that one.
  const bool applies = binding.applied_keys + binding.excluded_keys > 0;
  const std::vector<Unmatched>& unmatched = binding.unmatched;
  const bool fits = applies && (unmatched.empty() || skips_unmatched);
  if (const auto& scheme = model.foreign_scheme; scheme && !(fits && scheme->spares_other_layers)) {
    throw Error(scheme->error);
  }
  if (fits) return;
  if (unmatched.empty()) throw Error(code::kWrongModel, adapter, " changes nothing that ", model.label, " holds");

  // The first key with a known cause, which says more than an unknown name.
  const Unmatched& first =
      *std::ranges::min_element(unmatched, {}, [](const Unmatched& each) { return each.code == code::kUnmatchedKeys; });
  const bool is_unknown_name = first.code == code::kUnmatchedKeys;
  std::string_view remedy;
  if (is_unknown_name || first.code == code::kShapeMismatch) {
    remedy = model.has_layout ? ". Check that this is the model that it was trained on"
                              : ". It is for another model, or its names need the layout that `lorabake layout` writes";
  }
  throw Error(is_unknown_name && !applies ? code::kWrongModel : first.code, adapter, ": ", unmatched.size(),
              " of its keys cannot be merged into ", model.label, ", first ", first.key, ": ", first.reason, remedy);
}

// The warnings of binding. Each follows the adapter's name.
std::vector<std::string> warnings_of(const Binding& binding) {
  std::vector<std::string> warnings(binding.warnings.begin(), binding.warnings.end());
  for (const auto& [component, count] : binding.absent) {
    warnings.push_back(text("its ", count, " keys for ", component.first, " are left out, as this model holds none"));
  }
  if (binding.excluded_keys > 0) {
    warnings.push_back(text("its ", binding.excluded_keys, " keys for the layout's other models are left out"));
  }
  return warnings;
}

void add_adapter(lorabake_merge& merge, const lorabake_model& model, const lorabake_use& use, bool skips_unmatched) {
  const lorabake_adapter& adapter = *required(use.adapter, "an adapter");
  if (!std::isfinite(use.strength)) throw Error(code::kInvalidArgument, "the strength must be a finite number");
  const size_t index = merge.bound.adapter_count();
  Binding binding = merge.bound.add(adapter.data, {use.strength, model.role, nullptr});
  check_fit(adapter.data.name, binding, model, skips_unmatched);
  for (Unmatched& each : binding.unmatched) {
    for (std::string* shown : {&each.key, &each.reason}) *shown = printable(*shown);
    merge.unmatched.emplace_back(index, std::move(each));
  }
  for (const Warning& warning : adapter.warnings) merge.warnings.push_back(printable(worded(warning)));
  for (const std::string& warning : warnings_of(binding)) {
    merge.warnings.push_back(printable(text(adapter.data.name, ": ", warning)));
  }
  if (adapter.file) merge.adapter_files.push_back(adapter.file);
}

void check_has_the_other_parts(const ModelTensor& stored, const LoraModel& model) {
  for (const AppliedPatch& applied : stored.patches) {
    if (!applied.bound->spans_tensors) continue;
    for (const Site& site : applied.bound->sites) {
      const Tensor& other = model.tensors()[site.tensor].tensor;
      if (&other == &stored.tensor || has_bytes(other)) continue;
      throw Error(code::kUnsupported, "the ", applied.bound->patch.algorithm, " patch on ", stored.tensor.name(),
                  " needs the weights of ", other.name(), " too. Give that tensor's data to lorabake_model_create, or",
                  " use lorabake_model_open");
    }
  }
}

// Throws if this library cannot write the result, or would lose the change in it.
void check_can_change(const ModelTensor& stored, const lorabake_merge& merge) {
  const Tensor& tensor = stored.tensor;
  if (stored.shape != tensor.shape()) {
    throw Error(code::kUnsupported, "an adapter enlarges ", tensor.name(), " from ", shape_text(tensor.shape()), " to ",
                shape_text(stored.shape), ", and this library keeps every shape")
        .with(remedy::kUseCommand);
  }
  if (find_codec(tensor.type()) == nullptr && merge.rounding == Rounding::kAuto && !stored.is_replaced()) {
    throw Error(code::kAdapterLost, tensor.name(), " is ", tensor.type().name,
                ", which can only be rounded to nearest, and",
                " that may lose the adapter. Use another quantization of the model, or the lorabake command, which",
                " measures the loss and can widen the type");
  }
  check_encodable({}, stored, merge.rounding);
  check_has_the_other_parts(stored, merge.bound);
  if (!merge.model_file && has_bytes(tensor)) check_fp8_is_unscaled(tensor);
}

lorabake_merge make_merge(const lorabake_model& model, std::span<const lorabake_use> uses,
                          const lorabake_merge_options& options) {
  lorabake_merge merge = {model.unbound, read_rounding(options.rounding), model.file, {}, {}, {}, {}, {}};
  for (const lorabake_use& use : uses) add_adapter(merge, model, use, options.skip_unmatched != 0);
  for (size_t index = 0; index < merge.bound.tensors().size(); ++index) {
    const ModelTensor& stored = merge.bound.tensors()[index];
    merge.indices.emplace(stored.tensor.name(), index);
    if (stored.patches.empty()) continue;
    check_can_change(stored, merge);
    merge.touched.push_back(index);
  }
  return merge;
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_merge_create(const lorabake_model* model, const lorabake_use* uses, size_t count,
                                      const lorabake_merge_options* options, lorabake_merge** merge) {
  return create(merge, [&] {
    required(model, "the model");
    return make_merge(*model, items(uses, count, "the array of adapters"), read_options(options));
  });
}

void lorabake_merge_free(lorabake_merge* merge) { delete merge; }

bool lorabake_merge_touches(const lorabake_merge* merge, const char* name) {
  if (merge == nullptr || name == nullptr) return false;
  const auto found = merge->indices.find(std::string_view(name));
  return found != merge->indices.end() && !merge->bound.tensors()[found->second].patches.empty();
}

const char* lorabake_merge_touched(const lorabake_merge* merge, size_t index) {
  if (merge == nullptr || index >= merge->touched.size()) return nullptr;
  return merge->bound.tensors()[merge->touched[index]].tensor.name().c_str();
}

const char* lorabake_merge_unmatched(const lorabake_merge* merge, size_t index, size_t* use, const char** reason) {
  if (merge == nullptr || index >= merge->unmatched.size()) return nullptr;
  const auto& [adapter, unmatched] = merge->unmatched[index];
  if (use != nullptr) *use = adapter;
  if (reason != nullptr) *reason = unmatched.reason.c_str();
  return unmatched.key.c_str();
}

const char* lorabake_merge_warning(const lorabake_merge* merge, size_t index) {
  return merge != nullptr && index < merge->warnings.size() ? merge->warnings[index].c_str() : nullptr;
}
