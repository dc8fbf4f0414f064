// What differs between POSIX (os_posix.cpp) and Windows (os_windows.cpp) in naming, reading and writing files.
//
// A descriptor is the system's own. On Windows that is a HANDLE, of which only 32 bits count, and not a descriptor of
// the C runtime: a process may hold several runtimes, each with its own table.
#pragma once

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

// These three give -1 and set last_error() when they fail. A read or a write may be short; a read gives 0 at the end.
int open_for_reading(const std::filesystem::path& path);
int64_t read_at(int descriptor, int64_t offset, int64_t size, uint8_t* out);
int64_t write_at(int descriptor, int64_t offset, int64_t size, const uint8_t* data);

struct Status {
  bool is_regular;  // not a folder, a pipe or a device
  int64_t size;
  uint64_t modified;  // in the system's own units
};

// Gives nothing, and sets last_error(), when it fails.
std::optional<Status> status_of(int descriptor);
void close(int descriptor);

// Copies without passing through our memory, as far as the system can, and gives the number of bytes. It reports no
// failure: a plain copy of the rest does, if it is a real one.
int64_t copy_directly(int from, int64_t from_offset, int to, int64_t to_offset, int64_t size);
// A hint to start writing these bytes to the disk.
void start_write_back(int descriptor, Range bytes);

}  // namespace lorabake::os
