// An output, and the checks on whether its place may be written. Nothing here changes a file.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "output/file_system.h"

namespace lorabake::output {

// A file or a folder that the run reads, and that must outlast it under every name.
struct Input {
  std::string name;
  int descriptor = -1;  // if it is open, this identifies it; if not, the name is its path
};

using InputNames = std::map<os::FileId, std::string>;
InputNames identify(const std::vector<Input>& inputs);

// A file that the output would replace.
struct Existing {
  std::string name;  // as in `Output::names`
  Path location;
};

// Where a file in an existing output folder is from.
enum class Origin : uint8_t {
  kWeights,  // of an earlier merge
  kCopy,     // a side file as that merge left it, or one that can be had again
  kUser,     // added or edited since, for all that is known
};

struct Output {
  Path path;  // the folder, or the (first) file
  bool is_folder = false;
  std::set<std::string> names;  // of all its files: relative to the folder, with slashes, or beside the first file
  int64_t size = 0;
  std::vector<Input> inputs;
  bool overwrite = false;
  // Gives each file's origin. A folder is replaced only if it holds weights of ours, and nothing of the user's.
  std::function<std::vector<Origin>(const std::vector<Existing>&)> origins;

  // The existing folder that is written in. An output folder that exists is filled, not replaced: it may be a mount
  // point, or someone's current folder.
  Path home() const;
};

// What clearing the leftovers of dead runs would change.
struct PendingRecovery {
  // For each path that it would restore or take away, where the file that it would leave there is meanwhile, if any.
  std::map<Path, std::optional<Path>> locations;
  int64_t freed_bytes = 0;
};

// Whether this is the name of a staging folder.
bool is_staging_name(std::string_view name);
// That of the output called `name`, or with an empty name, of the output that fills the folder.
std::string staging_name(std::string_view name);

// Throws if the output's folder is missing or read-only, or if the output would replace what it may not.
// Gives the files that it would replace or remove.
std::vector<Existing> check_place(const Output& output, const PendingRecovery& recovery = {});
// Throws if the disk is known to lack room for the output.
void check_space(const Output& output, const PendingRecovery& recovery = {});

}  // namespace lorabake::output
