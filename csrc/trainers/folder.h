// Which of a folder's files are an adapter's weights, and which config goes with them.
#pragma once

#include <map>
#include <set>

#include "base/error.h"
#include "base/names.h"

namespace lorabake::trainers {

// The name of the config that a trainer writes with weights of this name. Empty if there is none.
std::string config_name(const std::string& weights_name);
// The names that trainers give their weights, the best first.
Names standard_adapter_names();
// Whether a weights file's name shows that it holds nothing that was trained with the adapter.
bool is_harmless(const std::string& name);

// What lies in a folder, on the disk or elsewhere.
class Folder {
 public:
  // One that cannot be listed may still let known files be read.
  explicit Folder(const std::string& path);
  // Of these files and no subfolders.
  Folder(std::string label, const Names& files);

  // In lower case.
  Names names() const;
  bool has(std::string_view lower_name) const { return entries_.contains(lower_name); }
  // Empty if it is not there.
  std::string path_of(std::string_view lower_name) const;

  // The entries that are named like weights, and not like the state of a training run.
  Names weights_files() const;
  // The one that is the adapter, or an empty name. Throws for several, and for a whole model.
  std::string adapter() const;
  // The refusal if there is none. `inner` are the subfolders that have one.
  Error no_adapter(const Names& inner) const;

  // Each gives a path, or an empty one. The config that the trainer wrote with these weights, going by their name.
  std::string own_config(const std::string& weights_name) const;
  // The config beside a renamed file, unless the folder holds other weights, to which it may belong.
  std::string unclaimed_config(const std::string& weights_name) const;
  // A PEFT config for which no file of a trainer's own name is there.
  std::string doubtful_config() const;

 private:
  Names candidates() const;

  std::string label_;
  bool is_on_disk_ = false;
  std::map<std::string, std::string, std::less<>> entries_;  // by lower-case name
};

// The weights file that an adapter's path stands for: itself, or the one in its folder or beside its config.
std::string find_adapter_file(const std::string& path);
// The adapter's name: its file's, or its folder's where the file has a trainer's standard name.
std::string display_name(const std::string& weights);
// Whether new files beside these weights would be found in their place, or would part them from their config.
bool is_displaced(const std::string& weights, const Names& new_names, bool is_by_folder);

}  // namespace lorabake::trainers
