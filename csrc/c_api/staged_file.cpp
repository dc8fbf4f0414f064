#include "c_api/staged_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "base/drain.h"
#include "c_api/boundary.h"

namespace lorabake::c_api {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".lorabake-part";

Error write_failure(const fs::path& path, int number) {
  return Error(number == ENOENT ? code::kNotFound : code::kIoError, "cannot write ", path.string(), ": ",
               std::generic_category().message(number));
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

fs::path staging_path(const fs::path& path) {
  // The whole must stay under every file system's 255 bytes, and is cut between UTF-8 characters.
  const std::string name = path.filename().string();
  size_t length = std::min<size_t>(name.size(), 230);
  while (length > 0 && (name[length] & 0xC0) == 0x80) --length;
  return folder_of(path) / text(".", name.substr(0, length), kSuffix);
}

bool is_same_file(const struct stat& first, const struct stat& second) {
  return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

bool is_file_at(int descriptor, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor, &opened) == 0 && ::stat(path.c_str(), &named) == 0 && is_same_file(opened, named);
}

bool means_absent(int number) { return number == ENOENT || number == ENOTDIR || number == ELOOP; }

// A failure to look throws, since "none" would let the input be replaced.
const Source* input_at(const StagedFile::Inputs& inputs, const fs::path& path) {
  struct stat named{};
  if (::stat(path.c_str(), &named) != 0) {
    if (means_absent(errno)) return nullptr;
    throw write_failure(path, errno);
  }
  for (const auto& input : inputs) {
    struct stat opened{};
    if (::fstat(input->descriptor(), &opened) != 0) throw write_failure(path, errno);
    if (is_same_file(opened, named)) return input.get();
  }
  return nullptr;
}

// Without the lock, as on a file system that has none, a leftover cannot be told from a living run's file, and stays.
void remove_if_abandoned(const fs::path& staging) {
  const int descriptor = ::open(staging.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return;
  if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0 && is_file_at(descriptor, staging)) ::unlink(staging.c_str());
  ::close(descriptor);
}

void clear_leftovers(const fs::path& folder, const StagedFile::Inputs& inputs) {
  std::error_code unreadable;
  for (fs::directory_iterator entry(folder, unreadable), end; entry != end; entry.increment(unreadable)) {
    const std::string name = entry->path().filename().string();
    const bool is_staging = name.starts_with('.') && name.ends_with(kSuffix) && entry->is_regular_file(unreadable);
    if (is_staging && input_at(inputs, entry->path()) == nullptr) remove_if_abandoned(entry->path());
  }
}

void check_space(const fs::path& folder, int64_t size) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some network file systems report no size at all.
  if (unknown || space.capacity == 0 || space.available >= static_cast<uint64_t>(size)) return;
  throw Error(code::kIoError, "the output needs ", size, " bytes, and ", folder.string(), " has ", space.available,
              " free; make room, or choose an output on another disk");
}

// Makes a rename last. Not every file system can, and the data is safe either way.
void flush_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

}  // namespace

StagedFile::StagedFile(fs::path path, bool overwrite, const Inputs& inputs, int64_t size)
    : path_(std::move(path)), staging_(staging_path(path_)), overwrite_(overwrite), size_(size) {
  for (const fs::path& name : {path_, staging_}) {
    if (const Source* input = input_at(inputs, name)) {
      throw Error(code::kInvalidArgument, "the output ", path_.string(), " is the input ", input->label(),
                  "; choose another name");
    }
  }
  clear_leftovers(folder_of(path_), inputs);
  check_is_free();
  check_space(folder_of(path_), size);
  claim();
}

StagedFile::~StagedFile() {
  // After a rename the name is free, and may be another run's already.
  if (is_file_at(descriptor_, staging_)) ::unlink(staging_.c_str());
  ::close(descriptor_);
}

void StagedFile::check_is_free() const {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path_, unreadable);
  if (!path_.has_filename() || (exists(status) && !is_regular_file(status))) {
    throw Error(code::kInvalidArgument, "the output \"", path_.string(), "\" is not the name of a regular file");
  }
  if (overwrite_) return;
  if (exists(fs::symlink_status(path_, unreadable))) throw Error(kOutputExists, path_.string(), " exists already");
  if (!means_absent(unreadable.value())) throw write_failure(path_, unreadable.value());
}

// A run that is dying, or one that is clearing leftovers, holds the lock for a moment: hence several tries.
void StagedFile::claim() {
  for (int tries_left = 25; tries_left > 0; --tries_left) {
    descriptor_ = ::open(staging_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
    if (descriptor_ < 0 && errno != EEXIST) throw write_failure(path_, errno);
    if (descriptor_ >= 0) {
      // A file system without locks fails in another way, and is written all the same.
      const bool is_taken = ::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
      if (!is_taken && is_file_at(descriptor_, staging_)) return;
      ::close(descriptor_);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    remove_if_abandoned(staging_);
  }
  throw Error(kOutputExists, "another merge is writing ", path_.string(), "; if none is, remove ", staging_.string());
}

void StagedFile::take_final_name() const {
  if (!is_file_at(descriptor_, staging_)) throw Error(code::kIoError, staging_.string(), " was removed meanwhile");
  // Unlike a rename, a link never replaces what has appeared since the last look. Not every file system has links.
  if (!overwrite_ && ::link(staging_.c_str(), path_.c_str()) == 0) return;
  check_is_free();
  if (::rename(staging_.c_str(), path_.c_str()) != 0) throw write_failure(path_, errno);
}

void StagedFile::commit() {
  drain(descriptor_, size_, path_.string());
  if (::fsync(descriptor_) != 0) throw write_failure(path_, errno);
  take_final_name();
  flush_folder(folder_of(path_));
}

}  // namespace lorabake::c_api
