// A file that has its final name only once it is whole.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/io.h"

namespace lorabake::c_api {

// It is written as ".NAME.lorabake-part" in the same folder, under a lock. So a second run aimed at the same output is
// refused, and what a killed run left is cleared by the next one in that folder.
class StagedFile {
 public:
  using Inputs = std::vector<std::shared_ptr<const Source>>;

  // The `inputs` are never replaced, under any name. The disk must have room for `size` bytes.
  StagedFile(std::filesystem::path path, bool overwrite, const Inputs& inputs, int64_t size);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  // Removes the file, unless it was committed.
  ~StagedFile();

  int descriptor() const { return descriptor_; }
  // Has cancellation points.
  void commit();

 private:
  void check_is_free() const;
  void claim();
  void take_final_name() const;

  std::filesystem::path path_;
  std::filesystem::path staging_;
  bool overwrite_;
  int64_t size_;
  int descriptor_ = -1;
};

}  // namespace lorabake::c_api
