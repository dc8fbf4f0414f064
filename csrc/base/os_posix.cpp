#include "base/os.h"

#ifndef _WIN32

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

namespace lorabake::os {
namespace {

static_assert(sizeof(off_t) == sizeof(int64_t), "models are larger than 2 GB: compile with -D_FILE_OFFSET_BITS=64");

template <class Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// How FUSE, network and shared-folder file systems answer a call that they lack. The last two differ on macOS.
bool means_unsupported(int cause) {
  constexpr std::array kCauses = {EINVAL, ENOSYS, ENOTSUP, EOPNOTSUPP};
  return std::ranges::count(kCauses, cause) != 0;
}

Status status_from(const struct stat& status) {
#ifdef __APPLE__
  const timespec modified = status.st_mtimespec;
#else
  const timespec modified = status.st_mtim;
#endif
  const uint64_t nanoseconds = static_cast<uint64_t>(modified.tv_sec) * 1'000'000'000 + modified.tv_nsec;
  return {.is_regular = S_ISREG(status.st_mode),
          .is_folder = S_ISDIR(status.st_mode),
          .size = status.st_size,
          .allocated = int64_t{512} * status.st_blocks,
          .modified = static_cast<int64_t>(nanoseconds),
          .id = {static_cast<uint64_t>(status.st_dev), status.st_ino},
          .owner = status.st_uid};
}

}  // namespace

std::filesystem::path path_named(const std::string& name) { return name; }

std::string name_of(const std::filesystem::path& path) { return path.native(); }

std::error_code last_error() { return {errno, std::generic_category()}; }

int open_for_reading(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  return uninterrupted([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
}

int create(const std::filesystem::path& path) {
  return uninterrupted([&] { return ::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666); });
}

int open_for_locking(const std::filesystem::path& path) {
  // NFS gives an exclusive lock only on a file that is open for writing.
  return uninterrupted([&] { return ::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK); });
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
  return status_from(status);
}

std::optional<Status> status_by_name(const std::filesystem::path& path, Links links) {
  struct stat status{};
  const auto look = [&] {
    return links == Links::kFollow ? ::stat(path.c_str(), &status) : ::lstat(path.c_str(), &status);
  };
  if (uninterrupted(look) != 0) return std::nullopt;
  return status_from(status);
}

uint64_t current_user() { return ::geteuid(); }

bool is_writable(const std::filesystem::path& folder) { return ::access(folder.c_str(), W_OK | X_OK) == 0; }

void close(int descriptor) { ::close(descriptor); }

bool set_size_sparsely(int, int64_t) { return false; }

bool flush(int descriptor) {
#ifdef F_FULLFSYNC
  // After macOS's fsync, the drive may still hold the data back, and store the rename first.
  if (uninterrupted([&] { return ::fcntl(descriptor, F_FULLFSYNC); }) == 0) return true;
  // File systems that lack the call answer in many ways. These causes mean a lost write, which is reported only once.
  if (errno == EIO || errno == ENOSPC || errno == EDQUOT) return false;
#endif
  return uninterrupted([&] { return ::fsync(descriptor); }) == 0 || means_unsupported(errno);
}

bool flush_folder(const std::filesystem::path& folder) {
  const int descriptor = open_for_reading(folder);
  const int cause = descriptor >= 0 && flush(descriptor) ? 0 : errno;
  if (descriptor >= 0) ::close(descriptor);
  errno = cause;
  return cause == 0 || cause == EACCES || means_unsupported(cause);
}

bool rename_if_free(const std::filesystem::path& from, const std::filesystem::path& to) {
  return ::link(from.c_str(), to.c_str()) == 0;
}

bool rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0;
}

bool means_held(const std::error_code& cause) {
  constexpr std::array kCauses = {EACCES, EPERM, EBUSY, ETXTBSY};
  return std::ranges::count(kCauses, cause.value()) != 0;
}

bool can_replace(const std::filesystem::path&) { return true; }

Locking try_lock(int descriptor) {
  if (uninterrupted([&] { return ::flock(descriptor, LOCK_EX | LOCK_NB); }) == 0) return Locking::kLocked;
  return errno == EWOULDBLOCK || errno == EACCES ? Locking::kInUse : Locking::kUnsupported;
}

bool means_in_use(const std::error_code& cause) { return cause == std::errc::operation_would_block; }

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

bool wait_for_write_back(int descriptor, Range bytes) {
  constexpr unsigned kWriteAndWait = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (::sync_file_range(descriptor, bytes.begin, bytes.size(), kWriteAndWait) == 0) return true;
  // The kernel reports a lost write only once, so a later flush would not. These causes mean that none was lost.
  return means_unsupported(errno) || errno == ESPIPE || errno == EPERM || errno == EINTR;
}

bool flush_early(int descriptor) { return ::fdatasync(descriptor) == 0 || means_unsupported(errno) || errno == EINTR; }

#else

int64_t copy_directly(int, int64_t, int, int64_t, int64_t) { return 0; }

void start_write_back(int, Range) {}

bool wait_for_write_back(int, Range) { return true; }

bool flush_early(int) { return true; }

#endif

}  // namespace lorabake::os

#endif
