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

// A tensor that is no patch by itself: a whole parameter, one of an unknown kind, or an alpha without factors.
bool is_loose(const Module& module) {
  return module.is_full_parameter() || (module.has("alpha") && module.keys().size() == 1);
}

// Each module that has loose tensors below its name, such as a saved bias, after those tensors.
std::map<std::string_view, std::vector<const Module*>> groups_of(const std::vector<Module>& modules) {
  std::map<std::string_view, std::vector<const Module*>> groups;
  if (std::ranges::none_of(modules, is_loose)) return groups;
  std::map<std::string_view, const Module*> owners;
  for (const Module& module : modules) {
    if (!is_loose(module)) owners.emplace(module.name(), &module);
  }
  for (const Module& module : modules) {
    if (!is_loose(module)) continue;
    for (std::string_view name = module.name(); name.find('.') != std::string_view::npos;) {
      name = name.substr(0, name.rfind('.'));
      if (!owners.contains(name)) continue;
      groups[name].push_back(&module);
      break;
    }
  }
  for (auto& [name, group] : groups) group.push_back(owners.at(name));
  return groups;
}

// Without the levels that torch.compile and FSDP add, and the empty one that LyCORIS flattens to a second underscore.
std::string unwrapped(std::string name) {
  constexpr std::string_view kLevels[] = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"};
  for (const std::string_view level : kLevels) {
    for (size_t at = name.find(level); at != std::string::npos; at = name.find(level, at)) {
      name.erase(at, level.size() + 1);
    }
  }
  if (const size_t at = name.find("__"); at != std::string::npos) name.erase(at, 1);
  return name;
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
  std::vector<Module> modules = group_into_modules(adapter);
  std::set<const Module*> left_out;
  for (const auto& [name, group] : groups_of(modules)) {
    if (!check_group(group, use, binding)) left_out.insert(group.begin(), group.end());
  }
  for (Module& module : modules) {
    if (left_out.contains(&module)) continue;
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
// beats a flattened one, and either beats one that has to be unwrapped.
LoraModel::Match LoraModel::find(const std::string& module, Parameter parameter, const AdapterUse& use,
                                 bool among_allowed) const {
  const std::vector<std::string_view> endings = endings_of(parameter);
  const auto find_name = [&](const std::string& name) -> Match {
    for (const bool flattened : {false, true}) {
      for (const NameIndex& names : names_) {
        const Component& component = names.component();
        const bool is_allowed = use.role ? component.role == *use.role : !component.on_request;
        if (is_allowed != among_allowed) continue;
        if (const Target* target = names.find(name, endings, flattened)) return {&component, target};
      }
    }
    return {};
  };
  if (const Match match = find_name(module); match.target != nullptr) return match;
  const std::string plain = unwrapped(module);
  return plain == module ? Match() : find_name(plain);
}

bool LoraModel::check_group(const std::vector<const Module*>& group, const AdapterUse& use, Binding& binding) const {
  bool grows = false;  // then the module itself can be placed only once a replacement has been applied
  std::optional<Error> fault;
  const Module* culprit = nullptr;
  for (const Module* member : group) {
    Module trial = *member;
    Claims unused_claims;
    Binding unused;
    try {
      const auto placed = place_module(trial, use, {}, unused_claims, unused);
      if (placed && !placed->empty() && !placed->front().sites.empty())
        grows |= outgrows(placed->front(), tensors_[placed->front().sites.front().tensor]);
    } catch (const Error& error) {
      if (!is_skippable(error)) throw;
      const bool is_owner = member == group.back();
      if ((is_owner && grows && error.code() == code::kShapeMismatch) || (fault && !is_owner)) continue;
      // A saved weight of another size says more than the factors that were trained on it.
      if (fault && fault->code() == code::kShapeMismatch) continue;
      fault = error;
      culprit = member;
    }
  }
  if (!fault) return true;
  if (culprit != group.back() && fault->code() != code::kShapeMismatch && fault->code() != code::kUnsupported &&
      !culprit->name().ends_with(".weight") && !culprit->name().ends_with(".bias")) {
    fault = Error(code::kUnsupported, "it is no part of a known algorithm, and may change what the other tensors of ",
                  group.back()->name(), " mean");
  }
  for (std::string& key : culprit->keys()) binding.unmatched.push_back({std::move(key), fault->code(), fault->what()});
  const std::string reason = text("it goes with ", culprit->keys().front(), ": ", fault->what());
  for (const Module* member : group) {
    if (member == culprit) continue;
    for (std::string& key : member->keys()) binding.unmatched.push_back({std::move(key), fault->code(), reason});
  }
  return false;
}

std::optional<std::vector<BoundPatch>> LoraModel::place_module(Module& module, const AdapterUse& use,
                                                               const Claims& claims, Claims& own,
                                                               Binding& binding) const {
  std::vector<BoundPatch> placed;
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
      return std::nullopt;
    } else if (!patch.is_optional) {
      throw not_found(module, patch.parameter);
    }
  }
  check_widths(placed, tensors_);
  return placed;
}

void LoraModel::bind_module(Module& module, const AdapterUse& use, Claims& claims, Binding& binding) {
  Claims own;
  std::optional<std::vector<BoundPatch>> placed = place_module(module, use, claims, own, binding);
  if (!placed) return;
  claims.merge(own);
  for (BoundPatch& bound : *placed) apply(std::move(bound), use, binding);
  binding.applied_keys += module.keys().size();
}

// Accounts for a module that belongs to another role's model, or to a component that no input holds.
bool LoraModel::count_if_for_other_model(const Module& module, Parameter parameter, const AdapterUse& use,
                                         Binding& binding) const {
  const std::string plain = unwrapped(module.name());
  const auto absent = std::ranges::find_if(names_, [&](const NameIndex& names) {
    return !names.component().absent_flag.empty() &&
           (names.has_prefix_of(module.name()) || (plain != module.name() && names.has_prefix_of(plain)));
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
