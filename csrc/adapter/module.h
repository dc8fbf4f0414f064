// The tensors that an adapter holds for one module, by suffix.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "adapter/adapter_data.h"
#include "base/error.h"

namespace lorabake {

// The factor of a patch's delta, such as alpha / rank, and where it came from. This is PEFT's word: the public
// interface calls it an adapter's scale, but in the core a "scale" belongs to quantized weights.
struct Scaling {
  float value = 1;
  std::string source;
};

// One module's tensors. Algorithms take those that they use, so whatever is left over shows.
class Module {
 public:
  // Refers to the adapter, which must outlive it.
  Module(const AdapterData& adapter, std::string name) : adapter_(&adapter), name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  std::vector<std::string> keys() const;
  // A parameter saved whole under its own name, with no suffix.
  bool is_full_parameter() const { return has(""); }

  // Adds a tensor, which must be one of the adapter's.
  void add(std::string_view suffix, const Tensor& tensor) { tensors_.emplace(suffix, &tensor); }
  bool has(std::string_view suffix) const { return tensors_.contains(suffix); }
  bool has_any(std::initializer_list<std::string_view> suffixes) const;
  // The tensor with this suffix, marked as used. `require` throws where `take` gives nothing.
  std::optional<Tensor> take(std::string_view suffix);
  Tensor require(std::string_view suffix);
  std::optional<float> take_number(std::string_view suffix);
  void check_all_taken() const;
  // The number of elements in the tensors that have been taken.
  int64_t stored_values() const;

  // The module's scaling: an explicit one, else a ".scale" tensor, else alpha / rank, else 1. With no rank, alpha means
  // nothing.
  Scaling take_scaling(std::optional<int64_t> rank);

  // The error for tensors that do not fit one another.
  Error shape_error() const;

 private:
  const AdapterData* adapter_;
  std::string name_;
  std::multimap<std::string_view, const Tensor*> tensors_;
  std::set<std::string_view> taken_;
};

// The adapter's modules. Replacements come first, since the other patches go on top of them.
std::vector<Module> group_into_modules(const AdapterData& adapter);

}  // namespace lorabake
