// What lies behind the opaque handles. None changes once it is made, which is all of their thread safety.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "adapter/lora_model.h"
#include "c_api/boundary.h"
#include "checks/base_model.h"
#include "formats/header.h"
#include "quant/kernels/kernels.h"

struct lorabake_adapter {
  lorabake::AdapterData data;
  std::vector<lorabake::Warning> warnings;
  std::shared_ptr<const lorabake::Source> file;  // null if the app gave the tensors
};

struct lorabake_model {
  lorabake::LoraModel unbound;  // each merge starts as a copy
  std::string role;
  std::string label;
  bool has_layout = false;
  std::optional<lorabake::ForeignScheme> foreign_scheme;
  std::shared_ptr<const lorabake::Source> file;  // null if the app gave the tensors
};

struct lorabake_merge {
  lorabake::LoraModel bound;
  lorabake::Rounding rounding = lorabake::Rounding::kAuto;
  std::shared_ptr<const lorabake::Source> model_file;
  std::vector<std::shared_ptr<const lorabake::Source>> adapter_files;
  std::map<std::string, size_t, std::less<>> indices;  // of all tensors, by name
  std::vector<size_t> touched;
  std::vector<std::pair<size_t, lorabake::Unmatched>> unmatched;  // with the adapter's index
  std::vector<std::string> warnings;
};
