#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "c_api/handles.h"
#include "c_api/wording.h"
#include "checks/downloads.h"
#include "checks/layout_fit.h"
#include "checks/weight_scales.h"

namespace lorabake::c_api {
namespace {

constexpr std::string_view kMainRole = "model";

// What the app gave, whether by a path or tensor by tensor.
struct Description {
  ModelInfo info;
  std::vector<Tensor> tensors;
  std::shared_ptr<const Source> file;
};

// Throws for a name that is not printable. The app looks its tensors up by these names, so they cannot be escaped.
void check_names(const Description& model) {
  for (const Tensor& tensor : model.tensors) {
    if (is_printable(tensor.name())) continue;
    throw Error(model.file ? code::kInvalidFile : code::kInvalidArgument, model.info.label, ": the name of tensor ",
                tensor.name(), " holds a control code or is not UTF-8");
  }
}

Layout direct_layout(const Description& model, const std::string& role) {
  Layout layout = {"", model.info.architecture(), {}};
  layout.components.push_back(direct_component(role, with_recorded_shapes(model.tensors, model.info.metadata)));
  return layout;
}

std::set<std::string> roles_of(const Layout& layout) {
  std::set<std::string> roles;
  for (const Component& component : layout.components) {
    if (component.absent_flag.empty()) roles.insert(component.role);
  }
  return roles;
}

std::string choose_role(const Layout& layout, const lorabake_model_options& options) {
  const std::set<std::string> roles = roles_of(layout);
  if (options.role == nullptr && roles.size() == 1) return *roles.begin();
  if (options.role != nullptr && roles.contains(options.role)) return options.role;
  std::string names;
  for (const std::string& role : roles) names += (names.empty() ? "" : ", ") + role;
  throw Error(code::kInvalidArgument, "the option `role` must be one of the models that ", options.layout_path,
              " describes: ", names);
}

// The refusal of a weight whose stored values are not its real ones. This library writes no scales.
std::optional<Error> scale_refusal(const Tensor& weight, const WeightScales& scales) {
  if (std::optional<Error> refusal = scales.refusal(weight)) return refusal;
  const Tensor* scale = scales.tensor_for(weight);
  if (scale == nullptr) return std::nullopt;
  return Error(code::kUnsupported, weight.name(), " is stored scaled, by ", scale->name()).with(remedy::kUseCommand);
}

// By name, the tensors to which this library cannot add a change.
std::map<std::string, Error> refused_tensors(const ModelInfo& info, const TensorList& tensors, bool has_layout) {
  std::map<std::string_view, const Tensor*> by_name;
  for (const Tensor* tensor : tensors) by_name.emplace(tensor->name(), tensor);
  const WeightScales scales(info, [&](const std::string& name) {
    const auto found = by_name.find(name);
    return found == by_name.end() ? nullptr : found->second;
  });
  std::map<std::string, Error> refusals;
  for (const Tensor* tensor : tensors) {
    if (const auto refusal = scale_refusal(*tensor, scales)) refusals.emplace(tensor->name(), *refusal);
  }
  if (!has_layout) refusals.merge(refusals_without_layout(tensors));
  return refusals;
}

// Writes the refusals into the layout. There each leaves keys unmatched, which the app may skip.
void add_refusals(Layout& layout, const std::string& role, const std::map<std::string, Error>& refusals) {
  for (Component& component : layout.components) {
    if (component.role != role) continue;
    for (Target& target : component.targets) {
      for (const Placement& placement : target.placements) {
        const auto refusal = refusals.find(placement.tensor);
        if (refusal != refusals.end() && target.refusal.empty()) target.refusal = worded(refusal->second);
      }
    }
  }
}

lorabake_model make_model(const Description& model, const lorabake_model_options& options) {
  check_names(model);
  TensorList tensors;
  for (const Tensor& tensor : model.tensors) tensors.push_back(&tensor);
  check_is_model(model.info, tensors);
  const bool has_layout = options.layout_path != nullptr;
  std::string role(kMainRole);
  const auto layout = std::make_shared<Layout>(has_layout ? read_layout(*Source::file(options.layout_path))
                                                          : direct_layout(model, role));
  if (has_layout) {
    role = choose_role(*layout, options);
    check_layout_fits(*layout, options.layout_path, model.info, tensors, role);
  }
  add_refusals(*layout, role, refused_tensors(model.info, tensors, has_layout));
  return {LoraModel({{role, model.tensors}}, layout), role,      model.info.label, has_layout,
          find_foreign_scheme(model.info, tensors),   model.file};
}

Description describe_file(const std::string& path) {
  Header header = open_tensor_file(path);
  limit::kModelFileTensors.check(std::ssize(header.tensors), path);
  // Only the first part has the metadata, which may forbid a merge.
  if (header.metadata["split.count"].number().value_or(0) > 1) {
    throw Error(code::kUnsupported, path, " is one part of a split GGUF. Merge it with the lorabake command, or join",
                " the parts with `llama-gguf-split --merge`");
  }
  const bool has_fp8 = std::ranges::any_of(header.tensors, is_fp8);
  ModelInfo info = {path, header.format == Format::kGguf, std::move(header.metadata), read_model_config(path, has_fp8)};
  return {std::move(info), std::move(header.tensors), header.source};
}

Description describe_tensors(std::span<const lorabake_tensor> tensors) {
  Description model;
  model.info.label = "the model";
  for (const lorabake_tensor& given : tensors) model.tensors.push_back(borrowed_tensor(given, model.info.label));
  return model;
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_model_open(const char* path, const lorabake_model_options* options, lorabake_model** model) {
  return create(model,
                [&] { return make_model(describe_file(required(path, "the model's path")), read_options(options)); });
}

lorabake_status lorabake_model_create(const lorabake_tensor* tensors, size_t count,
                                      const lorabake_model_options* options, lorabake_model** model) {
  return create(model, [&] {
    return make_model(describe_tensors(items(tensors, count, "the array of tensors")), read_options(options));
  });
}

void lorabake_model_free(lorabake_model* model) { delete model; }
