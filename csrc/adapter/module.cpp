#include "adapter/module.h"

#include <cmath>

#include "adapter/keys.h"
#include "quant/codec.h"

namespace lorabake {

std::vector<std::string> Module::keys() const {
  std::vector<std::string> result;
  result.reserve(tensors_.size());
  for (const auto& [suffix, tensor] : tensors_) result.push_back(tensor->name());
  return result;
}

int64_t Module::stored_values() const {
  int64_t count = 0;
  for (const std::string_view suffix : taken_) count += tensors_.find(suffix)->second->elements();
  return count;
}

bool Module::has_any(std::initializer_list<std::string_view> suffixes) const {
  return std::ranges::any_of(suffixes, [this](std::string_view suffix) { return has(suffix); });
}

std::optional<Tensor> Module::take(std::string_view suffix) {
  const auto found = tensors_.find(suffix);
  if (found == tensors_.end()) return std::nullopt;
  if (tensors_.count(suffix) > 1) throw Error(code::kUnsupported, "its ", suffix, " is given twice, in two spellings");
  if (found->second->elements() == 0) throw Error(code::kShapeMismatch, found->second->name(), " is empty");
  taken_.insert(found->first);
  return *found->second;
}

Tensor Module::require(std::string_view suffix) {
  if (std::optional<Tensor> tensor = take(suffix)) return *tensor;
  constexpr std::string_view kDown = "lora_down.weight";
  constexpr std::string_view kUp = "lora_up.weight";
  if (suffix == kDown || suffix == kUp) {
    throw Error(code::kIncompleteAdapter, "half a pair: the ",
                suffix == kUp ? "up factor (lora_B)" : "down factor (lora_A)", " is missing");
  }
  throw Error(code::kIncompleteAdapter, "its ", suffix, " is missing");
}

std::optional<float> Module::take_number(std::string_view suffix) {
  const std::optional<Tensor> tensor = take(suffix);
  if (!tensor) return std::nullopt;
  if (tensor->elements() != 1) {
    throw Error(code::kShapeMismatch, tensor->name(), " should be one number, but is ", shape_text(tensor->shape()));
  }
  const float number = read_values(*tensor).front();
  if (!std::isfinite(number)) {
    throw Error(code::kNotFinite, adapter_->name, ": ", tensor->name(), " is NaN or infinite; the adapter is damaged");
  }
  return number;
}

void Module::check_all_taken() const {
  for (const auto& [suffix, tensor] : tensors_) {
    if (!taken_.contains(suffix))
      throw Error(code::kUnsupported, "its ", suffix, " does not go with its other tensors");
  }
}

Scaling Module::take_scaling(std::optional<int64_t> rank) {
  // Without a rank, alpha is unused and may have overflowed, as ai-toolkit's 9999999999 does in F16.
  const std::optional<Tensor> unused = rank ? std::nullopt : take("alpha");
  const std::optional<float> alpha = unused && unused->type().name == "F16" ? std::nullopt : take_number("alpha");
  const std::optional<float> stated = take_number("scale");
  Scaling scaling = {1, rank ? "no alpha, so 1" : "no rank, so 1"};
  if (const auto given = adapter_->scalings.find(name_); given != adapter_->scalings.end()) {
    scaling = {static_cast<float>(given->second), adapter_->scaling_source};
  } else if (stated) {
    scaling = {*stated, "scale tensors"};
  } else if (alpha && rank) {
    // kohya and LyCORIS read an alpha of 0 as "equal to the rank".
    scaling = {*alpha == 0 ? 1 : *alpha / static_cast<float>(*rank), "alpha tensors"};
  }
  // ai-toolkit's LoCon trains one more factor, which LyCORIS would fold into the up factor on saving.
  if (const std::optional<float> trained = take_number("scalar")) {
    scaling = {scaling.value * *trained, scaling.source + ", times scalar tensors"};
  }
  return scaling;
}

Error Module::shape_error() const {
  std::string shapes;
  // One for each suffix, or the message would grow with the keys, each of which gets a copy.
  for (auto entry = tensors_.begin(); entry != tensors_.end(); entry = tensors_.upper_bound(entry->first)) {
    const Shape& shape = entry->second->shape();
    if (!shape.empty()) shapes += text(shapes.empty() ? "" : ", ", entry->first, " ", shape_text(shape));
  }
  return Error(code::kShapeMismatch, "its tensors do not fit one another: ", shapes);
}

std::vector<Module> group_into_modules(const AdapterData& adapter) {
  const auto is_scale = [](const Key& key) { return key.suffix == "scale" || key.suffix == "scalar"; };
  std::set<std::string> scale_stems;  // of keys that end so, until a sibling shows them to be modules
  std::set<std::string> ia3_weights;
  std::vector<Key> keys;
  keys.reserve(adapter.tensors.size());
  for (const Tensor& tensor : adapter.tensors) {
    const Key& key = keys.emplace_back(parse_key(tensor.name()));
    if (is_scale(key)) scale_stems.insert(key.module);
    if (key.suffix == "on_input") ia3_weights.insert(key.module + ".weight");
  }
  for (const Key& key : keys) {
    if (!key.suffix.empty() && !is_scale(key)) scale_stems.erase(key.module);
  }

  std::map<std::string, Module> by_name;
  for (size_t i = 0; i < keys.size(); ++i) {
    const Tensor& tensor = adapter.tensors[i];
    Key key = std::move(keys[i]);
    // Some suffixes are ordinary parameter names too, and only their siblings tell: Flux's norms end in ".scale", and
    // LyCORIS calls its IA3 vector ".weight".
    if (is_scale(key) && scale_stems.contains(key.module)) key = {tensor.name(), {}};
    if (ia3_weights.contains(key.module)) key = {key.module.substr(0, key.module.rfind('.')), "weight"};
    // The tab keeps a bare parameter apart from a module of the same name.
    by_name.try_emplace(key.suffix.empty() ? key.module + '\t' : key.module, adapter, key.module)
        .first->second.add(key.suffix, tensor);
  }

  std::vector<Module> modules;
  modules.reserve(by_name.size());
  for (auto& [name, module] : by_name) modules.push_back(std::move(module));
  std::ranges::stable_partition(modules, [](const Module& module) { return module.has_any({"", "set_weight"}); });
  return modules;
}

}  // namespace lorabake
