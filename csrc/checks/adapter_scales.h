// Adapters that come without a config: whether they are adapters at all, and whether their scale can be trusted.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "adapter/adapter_data.h"
#include "base/error.h"

namespace lorabake {

// How the names of PEFT's modules begin.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

// The tensors that an adapter holds for one module, by canonical suffix. Refers to them.
struct ModuleKeys {
  std::string name;
  std::map<std::string_view, const Tensor*> parts;

  bool has(std::string_view suffix) const { return parts.contains(suffix); }
  // "LORA", "LOHA" or "LOKR", as PEFT names the algorithms that have a scale; otherwise empty.
  std::string_view scaled_algorithm() const;
  std::optional<int64_t> rank() const;
  bool is_whole_lokr() const { return has("lokr_w1") && has("lokr_w2"); }
  bool states_scale() const { return has("alpha") || has("scale"); }
  // Whether a strength has the effect of a scale: not so with DoRA, differences or replacements.
  bool is_linear_in_scale() const;
  // Whether the result depends on an alpha that the tensors leave out.
  bool lacks_scale() const { return !scaled_algorithm().empty() && !states_scale(); }
};

// In the order of their first tensors.
std::vector<ModuleKeys> keys_by_module(const std::vector<Tensor>& tensors);

// What surrounds an adapter's tensors.
struct AdapterContext {
  std::string label;  // how messages name it
  Value metadata;
  std::vector<std::string> configured_prefixes;  // of the keys for which a config in the header gives the scale
  std::string nearby_config;                     // the path of a PEFT config that may be this adapter's
  bool is_published_alone = false;               // of a kind that programs load as one file, at scale 1
};

// A number that a trainer recorded in the header, as a rule as text; 0 if there is none.
double recorded_number(const Value& metadata, std::string_view key);
// A scale, as messages show it.
std::string four_digits(double number);

// Throws for an adapter without tensors, and for one that a later lorabake converted.
void check_adapter_header(const std::string& label, size_t tensor_count, const Value& metadata);

// For tensors without a config. Throws if they are plain weights, or have keys that mean nothing without one.
void check_adapter_keys(const std::string& label, const std::vector<Tensor>& tensors);

// Throws `invalid_config` if a module's scale lies in a config that is missing. Returns the doubts that remain.
std::vector<Warning> check_adapter_scales(const AdapterData& adapter, const AdapterContext& context);

}  // namespace lorabake
