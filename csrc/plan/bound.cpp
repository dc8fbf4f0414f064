#include "plan/bound.h"

#include "base/phrases.h"
#include "families/diffusion/mixups.h"
#include "plan/comfyui.h"
#include "plan/declared_base.h"
#include "trainers/trainers.h"

namespace lorabake {
namespace {

std::map<std::string, std::vector<Tensor>> with_heads(const Views& views, const std::vector<Tie>& ties) {
  std::map<std::string, std::vector<Tensor>> by_role;
  for (const ModelView& view : views) {
    std::vector<Tensor>& tensors = by_role[view.role];
    for (const auto& [name, tensor] : view.tensors) tensors.push_back(tensor);
    for (const Tie& tie : ties) {
      const Tensor* table = tie.role == view.role ? view.tensors.find(tie.embedding) : nullptr;
      // Some checkpoints store a copy.
      if (table != nullptr && !view.tensors.contains(tie.head)) tensors.push_back(table->renamed(tie.head));
    }
  }
  return by_role;
}

Warnings absent_warnings(const BoundAdapter& adapter, const Layout& layout) {
  Warnings warnings;
  for (const auto& [component, count] : adapter.binding.absent) {
    const Warning left_out(cat(adapter.opened->name, ": left out ", counted(count, "key"), " for ", component.first,
                               ", which no given file holds"));
    warnings.push_back(with_way_to_give(left_out, component.second, layout));
  }
  return warnings;
}

}  // namespace

Bound::Bound(Views given_views, std::shared_ptr<const ModelLayout> given_layout)
    : views(std::move(given_views)), layout(std::move(given_layout)), model(with_heads(views, layout->ties), layout) {}

void Bound::add(BoundAdapter adapter, std::function<float(const std::string&)> factor) {
  adapter.binding =
      model.add(adapter.resolved->data, {static_cast<float>(adapter.strength), adapter.role, std::move(factor)});
  adapters.push_back(std::move(adapter));
}

std::vector<std::vector<size_t>> Bound::changed_by_each() const {
  std::vector<std::vector<size_t>> changed(adapters.size());
  for (size_t tensor = 0; tensor < model.tensors().size(); ++tensor) {
    for (const size_t adapter : model.tensors()[tensor].adapters()) changed[adapter].push_back(tensor);
  }
  return changed;
}

bool Bound::breaks(const Tie& tie) const {
  Names as_one;
  Names apart;
  for (const std::string& side : {tie.embedding, tie.head}) {
    for (const size_t index : model.tensors()[model.index_of(tie.role, side)].adapters()) {
      (adapters[index].resolved->keeps_tied ? as_one : apart).push_back(adapters[index].opened->name);
    }
  }
  if (as_one.empty() || apart.empty()) return !apart.empty();
  throw Error(code::kUnsupported,
              cat(as_one[0], " changes the embedding and the head as one, and ", apart[0],
                  " changes them apart. Merge ", as_one[0], " first, and ", apart[0], " into the result."));
}

Warnings Bound::own_warnings(size_t adapter) const {
  const BoundAdapter& own = adapters.at(adapter);
  Warnings found = own.resolved->warnings;
  for (const std::string& words : own.binding.warnings)
    found.emplace_back(sentence(cat(own.opened->name, ": ", words)));
  return found;
}

Warnings Bound::skipped_warnings(size_t adapter) const {
  const std::vector<Unmatched>& unmatched = adapters.at(adapter).binding.unmatched;
  if (unmatched.empty()) return {};
  return {Warning(sentence(cat(adapters[adapter].opened->name, ": skipped ", counted(std::ssize(unmatched), "key"),
                               ", first ", unmatched[0].key, ": ", unmatched[0].reason)))};
}

Warnings Bound::warnings() const {
  Warnings found = layout->warnings;
  ByName<Names> all_changed;
  const std::vector<std::vector<size_t>> changed = changed_by_each();
  for (size_t index = 0; index < adapters.size(); ++index) {
    const BoundAdapter& adapter = adapters[index];
    const OpenedAdapter& opened = *adapter.opened;
    std::set<std::string> roles;
    for (const size_t tensor : changed[index]) {
      const ModelTensor& stored = model.tensors()[tensor];
      roles.insert(stored.role);
      all_changed.add(stored.role).push_back(stored.tensor.name());
    }
    append(found, own_warnings(index));
    if (adapter.strength == 0) found.emplace_back(opened.name + " has the strength 0, so it changes nothing.");
    // An image model's adapters are meant for any of its fine-tunes.
    if (!layout->has_denoiser) append(found, other_base_warnings(opened, views));
    append(found, absent_warnings(adapter, *layout));
    append(found, skipped_warnings(index));
    if (!layout->has_denoiser) continue;
    append(found, families::adapter_mixups(opened.name, adapter_shapes(opened), roles, *layout, views));
    append(found, comfyui_warnings(adapter.resolved->data, adapter.strength));
  }
  append(found, families::model_mixups(all_changed, *layout, views));
  return found;
}

Warning with_way_to_give(const Warning& problem, const std::string& absent_flag, const Layout& layout) {
  const std::string& role = std::ranges::find(layout.components, absent_flag, &Component::absent_flag)->role;
  if (role != kDroppedRole) return problem.with(remedy::kGiveModel, role);
  return problem.with(remedy::kInWords,
                      "conversion to GGUF drops that part, so only the model's safetensors folder can take it");
}

}  // namespace lorabake
