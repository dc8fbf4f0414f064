// Adapters bound to a model: which patch lands where, from names and shapes alone.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "adapter/model_tensor.h"
#include "layout/layout.h"
#include "layout/name_index.h"

namespace lorabake {

struct Unmatched {
  std::string key;
  std::string_view code;
  std::string reason;
};

// Where an adapter's keys went. Each is applied, unmatched, absent, left out by role, or named in a warning.
struct Binding {
  size_t applied_keys = 0;
  size_t excluded_keys = 0;
  std::vector<Unmatched> unmatched;
  std::map<std::pair<std::string, std::string>, size_t> absent;  // keys, by component and the flag that takes it
  std::set<std::string> warnings;
  std::set<std::string> algorithms;
  std::set<std::string> scaling_sources;
};

struct AdapterUse {
  float strength = 1;
  std::optional<std::string> role;                  // confines it to one model
  std::function<float(const std::string&)> factor;  // multiplies the strength, by stored tensor name
};

class LoraModel {
 public:
  // Without a layout, the tensors go by their own names.
  LoraModel(const std::map<std::string, std::vector<Tensor>>& tensors_by_role, std::shared_ptr<const Layout> layout);

  // Binds every module that fits, whole or not at all. The caller decides whether the rest is an error.
  Binding add(const AdapterData& adapter, const AdapterUse& use);

  size_t adapter_count() const { return adapter_count_; }
  const std::vector<ModelTensor>& tensors() const { return tensors_; }
  // Throws if there is no such tensor.
  size_t index_of(const std::string& role, const std::string& name) const;
  // A model with only this tensor, which becomes tensor 0 and is read from `bytes`, its patches, and the tensors that
  // share them. A run of it costs nothing for the rest of the model.
  LoraModel subset(size_t tensor, Tensor bytes) const;

 private:
  struct Match {
    const Component* component = nullptr;
    const Target* target = nullptr;
  };

  // The modules of one adapter that have changed a target by an algorithm.
  using Claims = std::multimap<std::pair<const Target*, std::string>, std::string>;

  Match find(const std::string& module, Parameter parameter, const AdapterUse& use, bool among_allowed) const;
  // The module's patches in their places, or nothing if it is for another model. Throws if it does not fit.
  std::optional<std::vector<BoundPatch>> place_module(Module& module, const AdapterUse& use, const Claims& claims,
                                                      Claims& own, Binding& binding) const;
  // Whether a module and the loose tensors below it all fit. If not, all of their keys become unmatched.
  bool check_group(const std::vector<const Module*>& group, const AdapterUse& use, Binding& binding) const;
  void bind_module(Module& module, const AdapterUse& use, Claims& claims, Binding& binding);
  bool count_if_for_other_model(const Module& module, Parameter parameter, const AdapterUse& use,
                                Binding& binding) const;
  BoundPatch place(Patch patch, const Match& match) const;
  void apply(BoundPatch patch, const AdapterUse& use, Binding& binding);

  std::shared_ptr<const Layout> layout_;
  std::vector<NameIndex> names_;
  std::vector<ModelTensor> tensors_;
  std::map<std::pair<std::string, std::string>, size_t> indices_;  // by role and name
  size_t adapter_count_ = 0;
  size_t patch_count_ = 0;
};

}  // namespace lorabake
