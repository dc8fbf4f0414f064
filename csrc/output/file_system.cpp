#include "output/file_system.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/cancellation.h"

namespace lorabake::output {
namespace {

namespace fs = std::filesystem;

Error failure(const char* action, const Path& path, const std::error_code& cause) {
  return os::failure(action, os::name_of(or_current(path)), cause);
}

void remove_entry(const Path& path) {
  std::error_code cause;
  fs::remove(path, cause);
  if (cause) throw failure("remove", path, cause);
}

// Calls `attempt` until it gives true, for about three seconds.
template <class Attempt>
bool retry(const Attempt& attempt) {
  using namespace std::chrono_literals;
  for (auto pause = 12ms; pause < 2s; pause *= 2) {
    if (attempt()) return true;
    std::this_thread::sleep_for(pause);
  }
  return attempt();
}

}  // namespace

bool means_absent(const std::error_code& cause) {
  return cause == std::errc::no_such_file_or_directory || cause == std::errc::not_a_directory ||
         cause == std::errc::too_many_symbolic_link_levels;
}

std::optional<os::Status> status_at(const Path& path, os::Links links) {
  const Path named = or_current(path);
  const std::optional<os::Status> status = os::status_by_name(named, links);
  const std::error_code cause = os::last_error();
  if (!status && !means_absent(cause)) throw failure("look at", path, cause);
  return status;
}

bool is_folder(const Path& path, os::Links links) {
  const std::optional<os::Status> status = status_at(path, links);
  return status && status->is_folder;
}

std::set<std::string> names_in(const Path& folder, os::Links links) {
  std::set<std::string> names;
  if (!is_folder(folder, links)) return names;
  std::error_code cause;
  for (fs::directory_iterator entry(or_current(folder), cause), end; !cause && entry != end; entry.increment(cause)) {
    names.insert(os::name_of(entry->path().filename()));
  }
  if (cause && !means_absent(cause)) throw failure("list", folder, cause);
  return names;
}

bool make_folder(const Path& path) {
  std::error_code cause;
  const bool is_made = fs::create_directory(path, cause);
  if (cause && cause != std::errc::file_exists) throw failure("create", path, cause);
  return is_made;
}

void move(const Path& from, const Path& to) {
  std::error_code cause;
  const bool is_settled = retry([&] {
    cause = os::rename(from, to) ? std::error_code() : os::last_error();
    return !os::means_held(cause);
  });
  if (!is_settled) throw RefusedMove(failure("write", to, cause));
  if (cause) throw failure("write", to, cause);
}

bool can_replace(const Path& path) {
  return retry([&] { return os::can_replace(path); });
}

void remove_tree(const Path& top) {
  walk(top, [](const Path& path, const os::Status&) { remove_entry(path); });
}

// Writes the last byte, since some file systems lack ftruncate.
void size_file(int descriptor, int64_t size, const std::string& label) {
  if (size == 0 || os::set_size_sparsely(descriptor, size)) return;
  const uint8_t zero = 0;
  if (os::write_at(descriptor, size - 1, 1, &zero) < 0) throw os::failure("write", label, os::last_error());
}

// The flush itself cannot be interrupted, and on a slow disk would take minutes. So the data is waited for in steps.
void flush_file(int descriptor, int64_t size, const std::string& label) {
  constexpr int64_t kStep = int64_t{4} << 20;
  for (Range step{0, kStep}; step.begin < size; step = {step.end, step.end + kStep}) {
    cancellation_point();
    os::start_write_back(descriptor, {step.end, step.end + kStep});  // so that the disk is never idle
    if (!os::wait_for_write_back(descriptor, step)) throw os::failure("write", label, os::last_error());
  }
  if (!os::flush(descriptor)) throw os::failure("write", label, os::last_error());
}

void flush_folder(const Path& folder) {
  const Path named = or_current(folder);
  if (!os::flush_folder(named)) throw failure("write", named, os::last_error());
}

NewFile::NewFile(const Path& path) : descriptor_(os::create(path)) {
  if (descriptor_ < 0) throw failure("create", path, os::last_error());
}

bool FileLock::acquire() {
  release();
  const int descriptor = os::create(path_);
  if (descriptor < 0 && os::last_error() == std::errc::file_exists) return acquire_existing();
  return lock(descriptor, true);
}

bool FileLock::acquire_existing() {
  release();
  return lock(os::open_for_locking(path_), false);
}

bool FileLock::lock(int descriptor, bool is_creator) {
  if (descriptor < 0) {
    const std::error_code cause = os::last_error();
    if (means_absent(cause) || os::means_in_use(cause)) return false;  // another run has removed it, or has it
    throw failure("open", path_, cause);
  }
  descriptor_ = descriptor;
  const os::Locking result = os::try_lock(descriptor);
  if (result == os::Locking::kInUse || (result == os::Locking::kUnsupported && !is_creator)) release();
  return is_held();
}

bool FileLock::is_held() const {
  if (descriptor_ < 0) return false;
  const std::optional<os::Status> opened = os::status_of(descriptor_);
  if (!opened) throw failure("look at", path_, os::last_error());
  const std::optional<os::Status> named = status_at(path_);
  return named && named->id == opened->id;
}

void FileLock::remove_file() {
  // Where an open file cannot be removed, that same rule protects the file of the next holder.
  if (!os::kRemovesOpenFiles) release();
  remove_entry(path_);
  release();
}

void FileLock::release() {
  if (descriptor_ >= 0) os::close(std::exchange(descriptor_, -1));
}

}  // namespace lorabake::output
