// Opening a model, whether it is one file, numbered shards or a folder.
#pragma once

#include <functional>

#include "formats/header.h"
#include "models/view.h"

namespace lorabake {

// How a front end opens files.
struct Opener {
  std::function<std::shared_ptr<const Source>(const std::string& path)> open = Source::file;
  // Called before so many files are opened, which all stay open.
  std::function<void(int64_t count)> expect = [](int64_t) {};
};

// A safetensors index.
struct ShardIndex {
  std::string path;
  Value document;                     // its weight map is null
  std::map<std::string, Names> held;  // by shard, the tensors that the weight map puts there
};

struct ModelFiles {
  std::string path;  // the folder, or the first file; links are not resolved
  ModelView view;
  std::vector<Header> shards = {};  // each one's path is its source's label
  std::optional<ShardIndex> index = {};
  std::string folder = {};       // that it was given by, or that its index lies in
  std::string config_text = {};  // the view's config, as it is written
};

// One shard of a safetensors model may stand for them all, or only for itself. A GGUF's part always stands for all.
enum class LoneShard : uint8_t { kWholeModel, kAlone };

ModelFiles open_model(const std::string& path, const std::string& role, const Opener& opener, LoneShard lone_shard);
ShardIndex read_index(const std::string& path);
// Throws if this is the folder of an adapter.
void check_is_no_adapter_folder(const std::string& path);

}  // namespace lorabake
