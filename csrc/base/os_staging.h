// What differs between POSIX and Windows in making a file under a lock, and in giving it its final name.
#pragma once

#include <array>

#include "base/os.h"

namespace lorabake::os {

// The same for every name of one file. These two give nothing, and set last_error(), when they fail.
using FileId = std::array<uint64_t, 2>;
std::optional<FileId> id_of(int descriptor);
std::optional<FileId> id_at(const std::filesystem::path& path);

inline bool is_file_at(int descriptor, const std::filesystem::path& path) {
  const std::optional<FileId> id = id_of(descriptor);
  return id && id == id_at(path);
}

// A new file, locked until it is closed. Gives -1 and sets last_error(): to `file_exists` if the name is another's.
int create_locked(const std::filesystem::path& path);
// Where there are no locks, a leftover cannot be told from a living run's file, and stays.
void remove_unless_locked(const std::filesystem::path& path);
// Closes it too. A file that has been renamed stays.
void remove_locked(int descriptor, const std::filesystem::path& path);

// These give false, and set last_error(), when they fail.
bool flush(int descriptor);
bool rename_locked(int descriptor, const std::filesystem::path& from, const std::filesystem::path& to);
// Never replaces a file, and may leave the old name as well. Not every file system can do it.
bool rename_locked_if_free(int descriptor, const std::filesystem::path& from, const std::filesystem::path& to);

// Makes a rename last. Not every file system can, and the data is safe either way.
void flush_folder(const std::filesystem::path& folder);

}  // namespace lorabake::os
