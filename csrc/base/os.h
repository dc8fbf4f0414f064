// What differs between POSIX (os_posix.cpp) and Windows (os_windows.cpp) in naming, reading, writing and locking files.
//
// A descriptor is the system's own. On Windows that is a HANDLE, of which only 32 bits count, and not a descriptor of
// the C runtime: a process may hold several runtimes, each with its own table.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>

#include "base/error.h"
#include "base/range.h"

namespace lorabake::os {

// Our names are UTF-8 (or, on POSIX, any bytes), which the standard conversions may take for a Windows code page.
std::filesystem::path path_named(const std::string& name);
std::string name_of(const std::filesystem::path& path);

// "cannot ACTION LABEL: reason"
inline Error failure(const char* action, const std::string& label, const std::error_code& cause) {
  // The portable condition's words are ASCII, while those of Windows are in the user's code page.
  return Error(cause == std::errc::no_such_file_or_directory ? code::kNotFound : code::kIoError, "cannot ", action, " ",
               label, ": ", cause.default_error_condition().message());
}

// Of this thread's latest call to the system.
std::error_code last_error();

// Windows counts a transfer's bytes in 32 bits, and macOS refuses 2 GiB.
inline constexpr int64_t kLargestTransfer = int64_t{1} << 30;

// These give -1 and set last_error() when they fail. A read or a write may be short; a read gives 0 at the end.
int open_for_reading(const std::filesystem::path& path);
int create(const std::filesystem::path& path);            // for writing; `file_exists` if the name is taken
int open_for_locking(const std::filesystem::path& path);  // a file that exists
int64_t read_at(int descriptor, int64_t offset, int64_t size, uint8_t* out);
int64_t write_at(int descriptor, int64_t offset, int64_t size, const uint8_t* data);

// The same for every name of one file.
using FileId = std::array<uint64_t, 2>;

struct Status {
  bool is_regular = false;  // not a folder, a link, a pipe or a device
  bool is_folder = false;
  int64_t size = 0;
  int64_t allocated = 0;  // bytes on the disk, which holes make fewer
  int64_t modified = 0;   // in nanoseconds since 1970
  FileId id{};
  uint64_t owner = 0;  // comparable with current_user(); both are 0 on Windows
};

enum class Links : uint8_t { kKeep, kFollow };

// These give nothing, and set last_error(), when they fail.
std::optional<Status> status_of(int descriptor);
std::optional<Status> status_by_name(const std::filesystem::path& path, Links links);
uint64_t current_user();
bool is_writable(const std::filesystem::path& folder);
void close(int descriptor);

// Copies without passing through our memory, as far as the system can, and gives the number of bytes. It reports no
// failure: a plain copy of the rest does, if it is a real one.
int64_t copy_directly(int from, int64_t from_offset, int to, int64_t to_offset, int64_t size);
// Gives an empty file its size, so that no later write makes the system fill the gap before it with zeros. False where
// that takes no call of its own, or the call fails.
bool set_size_sparsely(int descriptor, int64_t size);
// A hint to start writing these bytes to the disk.
void start_write_back(int descriptor, Range bytes);

// These give false, and set last_error(), when they fail. The first three succeed where the system has no such call.
bool wait_for_write_back(int descriptor, Range bytes);
// Empties the disk's cache of a file that is still being written, where write-back can be started. False if a write was
// lost, which a later flush would not report again.
bool flush_early(int descriptor);
bool flush_folder(const std::filesystem::path& folder);
bool flush(int descriptor);
// Never replaces a file, and may leave the old name as well. Not every file system can do it.
bool rename_if_free(const std::filesystem::path& from, const std::filesystem::path& to);
bool rename(const std::filesystem::path& from, const std::filesystem::path& to);  // replaces a file

// Whether a rename may have failed only because a program has a file open. Windows and its shares forbid that.
bool means_held(const std::error_code& cause);
// False if it is known that this file is held so, or is protected.
bool can_replace(const std::filesystem::path& path);

// An exclusive lock, without waiting, until the descriptor is closed. On Windows, `create` and `open_for_locking` are
// themselves the lock: they fail while another has the file open for writing, with a cause that `means_in_use`.
enum class Locking : uint8_t { kLocked, kInUse, kUnsupported };
Locking try_lock(int descriptor);
bool means_in_use(const std::error_code& cause);

#ifdef _WIN32
inline constexpr bool kRemovesOpenFiles = false;
#else
inline constexpr bool kRemovesOpenFiles = true;
#endif

}  // namespace lorabake::os
