// A file that has its final name only once it is whole.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/io.h"

namespace lorabake::c_api {

// It is written as ".NAME.lorabake-part" in the same folder, under a lock. So a second run aimed at the same output is
// refused, and what a killed run left is cleared by the next.
class StagedFile {
 public:
  // The `inputs` are never replaced, under any name.
  StagedFile(std::filesystem::path path, bool overwrite, const std::vector<std::shared_ptr<const Source>>& inputs);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  // Removes the file, unless it was committed.
  ~StagedFile();

  int descriptor() const { return descriptor_; }
  void commit();

 private:
  void check_is_free() const;
  int open_locked(int flags) const;

  std::filesystem::path path_;
  std::filesystem::path staging_;
  bool overwrite_;
  int descriptor_ = -1;
  bool is_committed_ = false;
};

}  // namespace lorabake::c_api
