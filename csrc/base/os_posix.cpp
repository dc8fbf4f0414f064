#include "base/os.h"

#ifndef _WIN32

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/os_staging.h"

namespace lorabake::os {
namespace {

static_assert(sizeof(off_t) == sizeof(int64_t), "models are larger than 2 GB: compile with -D_FILE_OFFSET_BITS=64");

template <class Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

FileId id_in(const struct stat& status) { return {static_cast<uint64_t>(status.st_dev), status.st_ino}; }

}  // namespace

std::filesystem::path path_named(const std::string& name) { return name; }

std::string name_of(const std::filesystem::path& path) { return path.native(); }

std::error_code last_error() { return {errno, std::generic_category()}; }

int open_for_reading(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  return uninterrupted([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
}

int64_t read_at(int descriptor, int64_t offset, int64_t size, uint8_t* out) {
  return uninterrupted([&] { return ::pread(descriptor, out, std::min(size, kLargestTransfer), offset); });
}

int64_t write_at(int descriptor, int64_t offset, int64_t size, const uint8_t* data) {
  return uninterrupted([&] { return ::pwrite(descriptor, data, std::min(size, kLargestTransfer), offset); });
}

std::optional<Status> status_of(int descriptor) {
  struct stat status{};
  if (uninterrupted([&] { return ::fstat(descriptor, &status); }) != 0) return std::nullopt;
#ifdef __APPLE__
  const timespec modified = status.st_mtimespec;
#else
  const timespec modified = status.st_mtim;
#endif
  const uint64_t nanoseconds = static_cast<uint64_t>(modified.tv_sec) * 1'000'000'000 + modified.tv_nsec;
  return Status{S_ISREG(status.st_mode), status.st_size, nanoseconds};
}

void close(int descriptor) { ::close(descriptor); }

std::optional<FileId> id_of(int descriptor) {
  struct stat status{};
  return ::fstat(descriptor, &status) == 0 ? std::optional(id_in(status)) : std::nullopt;
}

std::optional<FileId> id_at(const std::filesystem::path& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? std::optional(id_in(status)) : std::nullopt;
}

int create_locked(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
  if (descriptor < 0) return -1;
  // A file system without locks fails in another way, and is written all the same.
  const bool is_taken = ::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (!is_taken && is_file_at(descriptor, path)) return descriptor;
  ::close(descriptor);
  errno = EEXIST;
  return -1;
}

void remove_unless_locked(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return;
  if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0) {
    remove_locked(descriptor, path);
  } else {
    ::close(descriptor);
  }
}

void remove_locked(int descriptor, const std::filesystem::path& path) {
  // After a rename the name is free, and may be another run's already.
  if (is_file_at(descriptor, path)) ::unlink(path.c_str());
  ::close(descriptor);
}

bool flush(int descriptor) { return ::fsync(descriptor) == 0; }

bool rename_locked(int /*descriptor*/, const std::filesystem::path& from, const std::filesystem::path& to) {
  return ::rename(from.c_str(), to.c_str()) == 0;
}

bool rename_locked_if_free(int /*descriptor*/, const std::filesystem::path& from, const std::filesystem::path& to) {
  return ::link(from.c_str(), to.c_str()) == 0;
}

void flush_folder(const std::filesystem::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

#ifdef __linux__

int64_t copy_directly(int from, int64_t from_offset, int to, int64_t to_offset, int64_t size) {
  int64_t done = 0;
  while (done < size) {
    off_t next_from = from_offset + done;
    off_t next_to = to_offset + done;
    const ssize_t count = ::copy_file_range(from, &next_from, to, &next_to, size - done, 0);
    if (count <= 0) break;
    done += count;
  }
  return done;
}

void start_write_back(int descriptor, Range bytes) {
  ::sync_file_range(descriptor, bytes.begin, bytes.size(), SYNC_FILE_RANGE_WRITE);
}

#else

int64_t copy_directly(int, int64_t, int, int64_t, int64_t) { return 0; }

void start_write_back(int, Range) {}

#endif

}  // namespace lorabake::os

#endif
