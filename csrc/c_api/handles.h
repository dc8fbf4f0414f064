// What lies behind the opaque handles. None changes once it is made, which is all of their thread safety.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "c_api/boundary.h"
#include "merge/task.h"
#include "plan/bound.h"

struct lorabake_adapter {
  std::shared_ptr<const lorabake::OpenedAdapter> opened;
  bool is_by_folder = false;
};

namespace lorabake::c_api {

struct Model {
  ModelFiles files;  // without shards if the app gave the tensors
  ModelView view;    // with its quantized layers dequantized
  std::optional<Layout> layout_file = {};
  std::string family = {};
  std::optional<ForeignScheme> foreign_scheme = {};
  ByName<std::string> refusals = {};  // why some tensors cannot take a change

  bool is_file() const { return !files.shards.empty(); }
};

// Adapters bound to some models, with a task for each tensor that they change.
struct Plan {
  // A scale tensor that the merge of a weight may rewrite.
  struct Scale {
    size_t weight;
    bool is_of_layer;
  };

  std::vector<std::shared_ptr<const Model>> models;
  std::vector<lorabake_adapter> adapters;
  Bound bound;
  Rounding rounding;
  std::string rounding_name;
  std::string imatrix_path = {};
  // Both by the index in `bound.model`. The tasks have no sinks.
  std::map<size_t, Task> tasks = {};
  std::map<size_t, Scale> scales = {};
  Warnings warnings = {};

  const ModelTensor& stored(size_t tensor) const { return bound.model.tensors()[tensor]; }
  bool touches(size_t tensor) const { return tasks.contains(tensor) || scales.contains(tensor); }
};

}  // namespace lorabake::c_api

struct lorabake_model {
  std::shared_ptr<const lorabake::c_api::Model> model;
};

// One model's part of a plan.
struct lorabake_merge {
  std::shared_ptr<const lorabake::c_api::Plan> plan;
  std::shared_ptr<const lorabake::c_api::Model> model;
  std::map<std::string, size_t, std::less<>> indices = {};  // of all its tensors, by name
  std::vector<size_t> touched = {};
  std::vector<std::pair<size_t, lorabake::Unmatched>> unmatched = {};  // with the adapter's index
  lorabake::Names warnings = {};
};

struct lorabake_report {
  lorabake::Value document;
  std::string json;
};
