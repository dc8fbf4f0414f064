// The tensors that an adapter holds for one module, by role.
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

struct Scale {
  float value = 1;
  std::string source;
};

// Algorithms take the roles that they use, so whatever is left over shows.
class Module {
 public:
  // Refers to the adapter, which must outlive it.
  Module(const AdapterData& adapter, std::string name) : adapter_(&adapter), name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  std::vector<std::string> keys() const;
  // A parameter saved whole under its own name, with no suffix.
  bool is_bare() const { return has(""); }

  // The tensor is one of the adapter's.
  void add(std::string_view role, const Tensor& tensor) { tensors_.emplace(role, &tensor); }
  bool has(std::string_view role) const { return tensors_.contains(role); }
  bool has_any(std::initializer_list<std::string_view> roles) const;
  std::optional<Tensor> take(std::string_view role);
  Tensor require(std::string_view role);
  std::optional<float> take_number(std::string_view role);
  void check_all_taken() const;
  // In the tensors that have been taken.
  int64_t stored_values() const;

  // The alpha rule, in its one place: an explicit scale, a scale tensor, alpha / rank, or 1. With no rank, alpha means
  // nothing.
  Scale take_scale(std::optional<int64_t> rank);

  // The module's tensors do not fit one another.
  Error misshapen() const;

 private:
  const AdapterData* adapter_;
  std::string name_;
  std::multimap<std::string_view, const Tensor*> tensors_;
  std::set<std::string_view> taken_;
};

// Replacements come first, since the other patches go on top of them.
std::vector<Module> group_into_modules(const AdapterData& adapter);

}  // namespace lorabake
