#include "adapter/lora_model.h"

#include <cmath>

#include "adapter/algorithms/algorithms.h"
#include "adapter/shape_checks.h"
#include "base/limits.h"

namespace lorabake {
namespace {

std::vector<std::string_view> endings_of(Parameter parameter) {
  switch (parameter) {
    case Parameter::kWeight:
      return {".weight", ""};
    case Parameter::kBias:
      return {".bias"};
    case Parameter::kModulation:
      return {".modulation"};
    case Parameter::kNamed:
      break;
  }
  return {""};
}

bool is_bundled_embedding(const Module& module) {
  return module.name().starts_with("bundle_emb.") || module.name() == "emb_params";
}

// Whether the error is the fault of one module, which the caller may skip. Anything else spoils the whole adapter.
bool is_skippable(const Error& error) {
  return error.code() == code::kUnmatchedKeys || error.code() == code::kShapeMismatch ||
         error.code() == code::kIncompleteAdapter || error.code() == code::kUnsupported;
}

Error not_found(const Module& module, Parameter parameter) {
  if (module.is_full_parameter()) {
    return Error(code::kUnmatchedKeys, "it is neither part of a known algorithm nor the name of a tensor of the model");
  }
  const char* what = parameter == Parameter::kBias ? "bias" : "tensor";
  return Error(code::kUnmatchedKeys, "the model has no ", what, " for ", module.name());
}

std::shared_ptr<const Layout> direct_layout(const std::map<std::string, std::vector<Tensor>>& tensors_by_role) {
  auto layout = std::make_shared<Layout>();
  for (const auto& [role, tensors] : tensors_by_role) layout->components.push_back(direct_component(role, tensors));
  return layout;
}

// Whether the patch makes the tensor grow: its one placement is whole, and larger than the tensor.
bool outgrows(const BoundPatch& bound, const ModelTensor& stored) {
  return bound.sites.size() == 1 && bound.sites.front().placement.is_whole(bound.shape) &&
         bound.shape.axes.size() == stored.shape.size() && element_count(bound.shape.axes) > stored.tensor.elements();
}

int64_t input_width(const BoundPatch& bound, const Site& site, const ModelTensor& stored) {
  return outgrows(bound, stored) ? stored.tensor.columns() : site.placement.width;
}

// Throws unless all patches on a tensor see it as the same matrix: those of earlier modules, and those of this one.
void check_widths(const std::vector<BoundPatch>& placed, const std::vector<ModelTensor>& tensors) {
  std::map<size_t, int64_t> widths;
  for (const BoundPatch& bound : placed) {
    for (const Site& site : bound.sites) {
      const ModelTensor& stored = tensors[site.tensor];
      const int64_t width = input_width(bound, site, stored);
      if (widths.try_emplace(site.tensor, stored.has_fixed_width ? stored.input_width : width).first->second == width)
        continue;
      throw Error(code::kUnsupported, "another patch sees ", stored.tensor.name(),
                  " in a different shape; merge them one after the other");
    }
  }
}

void grow(ModelTensor& stored, const ModuleShape& shape, Binding& binding) {
  for (size_t axis = 0; axis < stored.shape.size(); ++axis)
    stored.shape[axis] = std::max(stored.shape[axis], shape.axes[axis]);
  stored.width = element_count(stored.shape) / stored.shape.front();
  binding.warnings.insert(text("it enlarges ", stored.tensor.name(), " from ", shape_text(stored.tensor.shape()),
                               " to ", shape_text(stored.shape)));
}

}  // namespace

LoraModel::LoraModel(const std::map<std::string, std::vector<Tensor>>& tensors_by_role,
                     std::shared_ptr<const Layout> layout)
    : layout_(layout ? std::move(layout) : direct_layout(tensors_by_role)) {
  for (const Component& component : layout_->components) names_.emplace_back(component);
  for (const auto& [role, tensors] : tensors_by_role) {
    for (const Tensor& tensor : tensors) {
      if (!indices_.emplace(std::pair(role, tensor.name()), tensors_.size()).second) {
        throw Error(code::kInvalidArgument, "the model has two tensors named ", tensor.name());
      }
      const int64_t width = tensor.shape().empty() ? 1 : tensor.shape().back();
      tensors_.push_back({role, tensor, tensor.shape(), width, width, false, {}});
    }
  }
}

size_t LoraModel::index_of(const std::string& role, const std::string& name) const {
  const auto found = indices_.find({role, name});
  if (found == indices_.end()) throw Error(code::kUnmatchedKeys, "the model has no tensor named ", name);
  return found->second;
}

LoraModel LoraModel::subset(size_t tensor, Tensor bytes) const {
  LoraModel result({}, nullptr);
  result.adapter_count_ = adapter_count_;
  std::map<size_t, size_t> new_indices;
  const auto include = [&](size_t index) {
    const auto [entry, is_new] = new_indices.emplace(index, result.tensors_.size());
    if (is_new) result.tensors_.push_back(tensors_.at(index));
    return entry->second;
  };
  include(tensor);
  result.tensors_.front().tensor = std::move(bytes);

  std::map<const BoundPatch*, std::shared_ptr<BoundPatch>> renumbered;
  for (size_t i = 0; i < result.tensors_.size(); ++i) {  // which grows meanwhile
    std::vector<AppliedPatch> patches = result.tensors_[i].patches;
    for (AppliedPatch& applied : patches) {
      std::shared_ptr<BoundPatch>& copy = renumbered[applied.bound.get()];
      if (!copy) {
        copy = std::make_shared<BoundPatch>(*applied.bound);
        for (Site& site : copy->sites) site.tensor = include(site.tensor);
      }
      applied.bound = copy;
    }
    result.tensors_[i].patches = std::move(patches);
  }
  return result;
}

Binding LoraModel::add(const AdapterData& adapter, const AdapterUse& use) {
  if (!adapter.architecture.empty() && !layout_->architecture.empty() &&
      adapter.architecture != layout_->architecture) {
    throw Error(code::kWrongModel, adapter.name, " is for the architecture ", adapter.architecture,
                ", but the model is ", layout_->architecture, "; use the base that it was trained on");
  }
  ++adapter_count_;
  Binding binding;
  Claims claims;
  for (Module& module : group_into_modules(adapter)) {
    if (is_bundled_embedding(module)) {
      binding.warnings.insert(
          "it bundles text embeddings, which are not weights and are left out; load them separately");
      continue;
    }
    try {
      bind_module(module, use, claims, binding);
    } catch (const Error& error) {
      if (!is_skippable(error)) throw;
      for (std::string& key : module.keys()) binding.unmatched.push_back({std::move(key), error.code(), error.what()});
    }
  }
  return binding;
}

// The target that a module names, among the components that `use` allows or among the others. An exact name anywhere
// beats a flattened one.
LoraModel::Match LoraModel::find(const std::string& module, Parameter parameter, const AdapterUse& use,
                                 bool among_allowed) const {
  const std::vector<std::string_view> endings = endings_of(parameter);
  for (const bool flattened : {false, true}) {
    for (const NameIndex& names : names_) {
      const Component& component = names.component();
      const bool is_allowed = use.role ? component.role == *use.role : !component.on_request;
      if (is_allowed != among_allowed) continue;
      if (const Target* target = names.find(module, endings, flattened)) return {&component, target};
    }
  }
  return {};
}

void LoraModel::bind_module(Module& module, const AdapterUse& use, Claims& claims, Binding& binding) {
  std::vector<BoundPatch> placed;
  Claims own;
  for (Patch& patch : recognise(module)) {
    const Match match = find(module.name(), patch.parameter, use, true);
    if (match.target != nullptr) {
      const Claims::key_type claim = {match.target, patch.algorithm};
      if (patch.replaces) {
        limit::kReplacements.check(static_cast<int64_t>(claims.count(claim)) + 1,
                                   "what the adapter has for this layer");
      } else if (const auto other = claims.find(claim); other != claims.end()) {
        // Two spellings of one layer may be meant for different loaders, or to be added up.
        throw Error(code::kUnsupported, "the adapter also changes this layer as ", other->second,
                    ", and merging both might double it");
      }
      own.emplace(claim, module.name());
      placed.push_back(place(std::move(patch), match));
    } else if (placed.empty() && count_if_for_other_model(module, patch.parameter, use, binding)) {
      return;
    } else if (!patch.is_optional) {
      throw not_found(module, patch.parameter);
    }
  }
  check_widths(placed, tensors_);
  claims.merge(own);
  for (BoundPatch& bound : placed) apply(std::move(bound), use, binding);
  binding.applied_keys += module.keys().size();
}

// Accounts for a module that belongs to another role's model, or to a component that no input holds.
bool LoraModel::count_if_for_other_model(const Module& module, Parameter parameter, const AdapterUse& use,
                                         Binding& binding) const {
  const auto absent = std::ranges::find_if(names_, [&](const NameIndex& names) {
    return !names.component().absent_flag.empty() && names.has_prefix_of(module.name());
  });
  if (use.role && find(module.name(), parameter, use, false).target != nullptr) {
    binding.excluded_keys += module.keys().size();
  } else if (absent != names_.end()) {
    binding.absent[{absent->component().name, absent->component().absent_flag}] += module.keys().size();
  } else {
    return false;
  }
  return true;
}

BoundPatch LoraModel::place(Patch patch, const Match& match) const {
  if (!match.target->refusal.empty()) throw Error(code::kUnsupported, match.target->refusal);
  if (match.target->placements.empty())
    throw Error(code::kUnsupported, "the model's file does not store this parameter");
  const std::string& role = match.component->role;
  std::vector<const ModelTensor*> stored;
  stored.reserve(match.target->placements.size());
  for (const Placement& placement : match.target->placements)
    stored.push_back(&tensors_[index_of(role, placement.tensor)]);
  check_placements(*match.target, stored);

  const Target target = match_target(patch, *match.target, *stored.front());
  check_expansion(patch, target.shape);
  BoundPatch bound = {std::move(patch), target.shape, {}};
  for (const Placement& placement : target.placements)
    bound.sites.push_back({index_of(role, placement.tensor), placement});
  bound.spans_tensors = spans_tensors(bound);
  return bound;
}

void LoraModel::apply(BoundPatch patch, const AdapterUse& use, Binding& binding) {
  patch.order = patch_count_++;
  patch.adapter = adapter_count_ - 1;
  const auto bound = std::make_shared<const BoundPatch>(std::move(patch));
  binding.algorithms.insert(bound->patch.algorithm);
  if (bound->patch.scaling) binding.scaling_sources.insert(bound->patch.scaling->source);
  if (!bound->patch.warning.empty()) binding.warnings.insert(bound->patch.warning);

  for (size_t site = 0; site < bound->sites.size(); ++site) {
    ModelTensor& stored = tensors_[bound->sites[site].tensor];
    // A patch may read a tensor that it does not change, so the view is fixed even at strength 0.
    if (!stored.has_fixed_width) stored.input_width = stored.width = input_width(*bound, bound->sites[site], stored);
    stored.has_fixed_width = true;
    const float strength = use.strength * (use.factor ? use.factor(stored.tensor.name()) : 1);
    if (!std::isfinite(strength)) throw Error(code::kInvalidArgument, "the strength must be a finite number");
    if (strength == 0) continue;
    if (outgrows(*bound, stored)) grow(stored, bound->shape, binding);
    stored.patches.push_back({bound, site, strength});
  }
}

}  // namespace lorabake
