// Looking into a layout, for the few decisions that depend on the model.
#pragma once

#include <map>

#include "families/model_layout.h"
#include "models/view.h"

namespace lorabake {

// A model's parameters by their dotted names. It refers to the layout and the views.
class ModelTargets {
 public:
  // Of no model.
  ModelTargets();
  ModelTargets(const ModelLayout& layout, const Views& views);

  bool is_given() const { return !views_.empty(); }
  const ModelLayout& layout() const { return layout_; }
  const Views& views() const { return views_; }

  // Null if there is none.
  const Target* parameter(std::string_view key) const;
  const Target* weight(const std::string& module) const;
  bool weight_lies_in(const std::string& module, std::string_view tensor) const;
  // Sorted.
  Names names() const;
  // Whether a GGUF stores an output head. Some GGUFs of tied models do, and nothing in them shows the tie.
  bool has_own_gguf_head() const;

 private:
  const std::vector<std::map<std::string_view, const Target*>>& tables() const;

  const ModelLayout& layout_;
  const Views& views_;
  mutable std::vector<std::map<std::string_view, const Target*>> tables_;  // one for each component, once asked for
};

}  // namespace lorabake
