// The file operations that safe writing is made of. A failure throws; it is never taken for "nothing is there".
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "base/os.h"

namespace lorabake::output {

using Path = std::filesystem::path;

// For an empty path, which is the parent of a bare name, the current folder.
inline Path or_current(const Path& folder) { return folder.empty() ? "." : folder; }
inline Path child(const Path& folder, const std::string& name) { return folder / os::path_named(name); }

bool means_absent(const std::error_code& cause);
// Nothing if the path does not exist.
std::optional<os::Status> status_at(const Path& path, os::Links links = os::Links::kKeep);
inline bool is_present(const Path& path) { return status_at(path).has_value(); }
bool is_folder(const Path& path, os::Links links = os::Links::kKeep);
// Empty if the path is no folder.
std::set<std::string> names_in(const Path& folder, os::Links links = os::Links::kKeep);

// Calls `visit(path, status)` for `top` and all that is below it, a folder after its contents. Follows no link.
template <class Visit>
void walk(const Path& top, const Visit& visit) {
  const std::optional<os::Status> status = status_at(top);
  if (!status) return;
  if (status->is_folder) {
    for (const std::string& name : names_in(top)) walk(child(top, name), visit);
  }
  visit(top, *status);
}

// False if the name is taken.
bool make_folder(const Path& path);

// A rename that is still refused after some seconds, as it is while a program holds one of the files.
class RefusedMove : public Error {
 public:
  explicit RefusedMove(const Error& error) : Error(error) {}
};

// Replaces a file. Waits for a virus scanner or an indexer to let go of either.
void move(const Path& from, const Path& to);
// False if `move` is known not to be able to replace this file, after the same wait.
bool can_replace(const Path& path);
// Removes `top` and all that is below it, if it exists.
void remove_tree(const Path& top);

// Makes an empty file `size` bytes long without writing them, so that its parts can be written in any order.
void size_file(int descriptor, int64_t size, const std::string& label);
// Makes a file's `size` bytes durable. Has cancellation points.
void flush_file(int descriptor, int64_t size, const std::string& label);
// Makes the names in a folder durable, where the file system can.
void flush_folder(const Path& folder);

// Runs a step whose failure must not fail the write.
template <class Step>
void ignoring_errors(const Step& step) {
  try {
    step();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

// A file that did not exist, open for writing while this lives.
class NewFile {
 public:
  explicit NewFile(const Path& path);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile() { os::close(descriptor_); }

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

// A lock on a file. The system releases it however its holder ends, so it tells a living run from a dead one.
class FileLock {
 public:
  explicit FileLock(Path path) : path_(std::move(path)) {}
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() { release(); }

  // Creates the file if need be, and does not wait. On a file system without locks, the file's creator holds it.
  bool acquire();
  // The same for a file that exists; creates nothing.
  bool acquire_existing();
  // False once the file has lost its name, since the lock then excludes nobody.
  bool is_held() const;
  void remove_file();
  void release();

 private:
  bool lock(int descriptor, bool is_creator);

  Path path_;
  int descriptor_ = -1;
};

}  // namespace lorabake::output
