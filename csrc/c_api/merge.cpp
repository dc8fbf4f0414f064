// Making merges, and the lists that each has.

#include "base/text.h"
#include "c_api/binding.h"
#include "c_api/wording.h"

namespace lorabake::c_api {
namespace {

lorabake_merge part_of(const std::shared_ptr<const Plan>& plan, const std::shared_ptr<const Model>& model) {
  lorabake_merge merge = {plan, model};
  for (const auto& [name, tensor] : model->view.tensors) {
    const size_t index = plan->bound.model.index_of(model->view.role, name);
    merge.indices.emplace(name, index);
    if (plan->touches(index)) merge.touched.push_back(index);
  }
  for (size_t adapter = 0; adapter < plan->adapters.size(); ++adapter) {
    for (const Unmatched& each : plan->bound.adapters[adapter].binding.unmatched) {
      merge.unmatched.emplace_back(adapter, Unmatched{printable(each.key), each.code, printable(each.reason)});
    }
  }
  merge.warnings = worded(plan->warnings);
  return merge;
}

void make_merges(std::span<const lorabake_model* const> handles, std::span<const lorabake_use> uses,
                 const lorabake_merge_options& options, lorabake_merge** merges) {
  if (handles.empty()) throw Error(code::kInvalidArgument, "no model was given");
  Models models;
  for (const lorabake_model* handle : handles) models.push_back(required(handle, "the model")->model);
  const auto plan = std::make_shared<const Plan>(make_plan(models, uses, options));
  std::vector<std::unique_ptr<lorabake_merge>> made;
  for (const auto& model : models) made.push_back(std::make_unique<lorabake_merge>(part_of(plan, model)));
  for (auto& merge : made) *merges++ = merge.release();
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_merge_create(const lorabake_model* model, const lorabake_use* uses, size_t count,
                                      const lorabake_merge_options* options, lorabake_merge** merge) {
  return lorabake_merge_create_all(&model, 1, uses, count, options, merge);
}

lorabake_status lorabake_merge_create_all(const lorabake_model* const* models, size_t model_count,
                                          const lorabake_use* uses, size_t count, const lorabake_merge_options* options,
                                          lorabake_merge** merges) {
  return guarded([&] {
    std::fill_n(required(merges, "the pointer for the new handle"), model_count, nullptr);
    make_merges(items(models, model_count, "the array of models"), items(uses, count, "the array of adapters"),
                read_options(options), merges);
  });
}

void lorabake_merge_free(lorabake_merge* merge) { delete merge; }

bool lorabake_merge_touches(const lorabake_merge* merge, const char* name) {
  if (merge == nullptr || name == nullptr) return false;
  const auto found = merge->indices.find(std::string_view(name));
  return found != merge->indices.end() && merge->plan->touches(found->second);
}

const char* lorabake_merge_touched(const lorabake_merge* merge, size_t index) {
  if (merge == nullptr || index >= merge->touched.size()) return nullptr;
  return merge->plan->stored(merge->touched[index]).tensor.name().c_str();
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
