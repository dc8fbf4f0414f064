// Adapters bound to the models of one run, from names and shapes alone. Every front end starts from this.
#pragma once

#include "adapter/lora_model.h"
#include "families/model_layout.h"
#include "trainers/opened.h"

namespace lorabake {

// One adapter at each step: as it was asked for, as its files give it, as it suits the model, and where it went.
struct BoundAdapter {
  std::shared_ptr<const OpenedAdapter> opened;
  std::shared_ptr<const ResolvedAdapter> resolved;
  double strength = 1;
  std::optional<std::string> role = {};  // to which it is confined
  Binding binding = {};
};

struct Bound {
  // The views have their quantized layers dequantized. A tied head becomes a second tensor over the embedding's bytes,
  // to change apart.
  Bound(Views given_views, std::shared_ptr<const ModelLayout> given_layout);

  // Binds all that fits. `factor` multiplies the strength, by stored tensor name.
  void add(BoundAdapter adapter, std::function<float(const std::string&)> factor = nullptr);

  // For each adapter, the indices of the tensors that it changes.
  std::vector<std::vector<size_t>> changed_by_each() const;
  // Whether the adapters make a tied embedding differ from its head. Throws if only some of them do.
  bool breaks(const Tie& tie) const;

  // The warnings about one adapter's own tensors and scales, and about its unmatched keys, which were skipped.
  Warnings own_warnings(size_t adapter) const;
  Warnings skipped_warnings(size_t adapter) const;
  // All of them, and all others that names and shapes give cause for.
  Warnings warnings() const;

  Views views;
  std::shared_ptr<const ModelLayout> layout;
  LoraModel model;
  std::vector<BoundAdapter> adapters;
};

// How to supply the absent component that the layout marks with this flag.
Warning with_way_to_give(const Warning& problem, const std::string& absent_flag, const Layout& layout);

}  // namespace lorabake
