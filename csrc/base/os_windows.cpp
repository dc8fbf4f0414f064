#include "base/os.h"

#ifdef _WIN32

#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#include <winioctl.h>

#include <algorithm>

namespace lorabake::os {
namespace {

constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

// INVALID_HANDLE_VALUE is -1.
int descriptor_of(HANDLE handle) { return HandleToLong(handle); }
HANDLE handle_of(int descriptor) { return LongToHandle(descriptor); }

uint64_t joined(DWORD high, DWORD low) { return uint64_t{high} << 32 | low; }

// Keeps the cause of an earlier failure.
void close_handle(HANDLE handle) {
  const DWORD cause = ::GetLastError();
  ::CloseHandle(handle);
  ::SetLastError(cause);
}

// Nobody else may write, rename or remove the file while it is open.
int open_exclusively(const std::filesystem::path& path, DWORD disposition) {
  return descriptor_of(::CreateFileW(path.c_str(), GENERIC_WRITE | FILE_READ_ATTRIBUTES, FILE_SHARE_READ, nullptr,
                                     disposition, FILE_ATTRIBUTE_NORMAL, nullptr));
}

// A symbolic link or a junction. Other reparse points, such as a cloud folder's, are files in their own right.
bool is_link(HANDLE file) {
  FILE_ATTRIBUTE_TAG_INFO facts{};
  return ::GetFileInformationByHandleEx(file, FileAttributeTagInfo, &facts, sizeof(facts)) != 0 &&
         (facts.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) != 0 && IsReparseTagNameSurrogate(facts.ReparseTag);
}

// ReadFile or WriteFile at a position, whether or not the file was opened for overlapped use. Each call waits on an
// event of its own, since the file's own signal may be for another thread's call.
template <class Start>
int64_t transfer(int descriptor, int64_t offset, int64_t size, Start start) {
  OVERLAPPED request{};
  request.Offset = static_cast<DWORD>(offset);
  request.OffsetHigh = static_cast<DWORD>(offset >> 32);
  request.hEvent = ::CreateEventW(nullptr, TRUE, FALSE, nullptr);
  if (request.hEvent == nullptr) return -1;
  const HANDLE file = handle_of(descriptor);
  DWORD count = 0;
  const bool is_started = start(file, static_cast<DWORD>(std::min(size, kLargestTransfer)), &request) != 0 ||
                          ::GetLastError() == ERROR_IO_PENDING;
  const bool is_done = is_started && ::GetOverlappedResult(file, &request, &count, TRUE) != 0;
  close_handle(request.hEvent);
  return is_done ? int64_t{count} : -1;
}

}  // namespace

std::filesystem::path path_named(const std::string& name) {
  std::wstring wide(name.size(), L'\0');  // no character takes more units than bytes
  const int size = static_cast<int>(name.size());
  wide.resize(::MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, name.data(), size, wide.data(), size));
  if (wide.empty() && !name.empty()) throw Error(code::kInvalidArgument, "the path ", name, " is not UTF-8");
  return wide;
}

std::string name_of(const std::filesystem::path& path) {
  const std::wstring& wide = path.native();
  std::string name(3 * wide.size(), '\0');  // no unit takes more than three bytes
  name.resize(::WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()), name.data(),
                                    static_cast<int>(name.size()), nullptr, nullptr));
  return name;
}

std::error_code last_error() { return {static_cast<int>(::GetLastError()), std::system_category()}; }

int open_for_reading(const std::filesystem::path& path) {
  // Without the first flag, threads would read in turn. With the second, a folder opens and can be told from a file.
  constexpr DWORD kFlags = FILE_FLAG_OVERLAPPED | FILE_FLAG_BACKUP_SEMANTICS;
  return descriptor_of(::CreateFileW(path.c_str(), GENERIC_READ, kShareAll, nullptr, OPEN_EXISTING, kFlags, nullptr));
}

int create(const std::filesystem::path& path) { return open_exclusively(path, CREATE_NEW); }

int open_for_locking(const std::filesystem::path& path) { return open_exclusively(path, OPEN_EXISTING); }

int64_t read_at(int descriptor, int64_t offset, int64_t size, uint8_t* out) {
  const int64_t count = transfer(descriptor, offset, size, [&](HANDLE file, DWORD bytes, OVERLAPPED* request) {
    return ::ReadFile(file, out, bytes, nullptr, request);
  });
  return count < 0 && ::GetLastError() == ERROR_HANDLE_EOF ? 0 : count;
}

int64_t write_at(int descriptor, int64_t offset, int64_t size, const uint8_t* data) {
  return transfer(descriptor, offset, size, [&](HANDLE file, DWORD bytes, OVERLAPPED* request) {
    return ::WriteFile(file, data, bytes, nullptr, request);
  });
}

std::optional<Status> status_of(int descriptor) {
  const HANDLE file = handle_of(descriptor);
  if (::GetFileType(file) != FILE_TYPE_DISK) return Status{};
  BY_HANDLE_FILE_INFORMATION facts{};
  if (::GetFileInformationByHandle(file, &facts) == 0) return std::nullopt;
  constexpr uint64_t kTicksBefore1970 = 116'444'736'000'000'000;  // of 100 ns, from 1601
  const uint64_t ticks = joined(facts.ftLastWriteTime.dwHighDateTime, facts.ftLastWriteTime.dwLowDateTime);
  const bool is_folder = (facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0;
  const auto size = static_cast<int64_t>(joined(facts.nFileSizeHigh, facts.nFileSizeLow));
  return Status{.is_regular = !is_folder,
                .is_folder = is_folder,
                .size = size,
                .allocated = size,
                .modified = static_cast<int64_t>((ticks - kTicksBefore1970) * 100),
                .id = {facts.dwVolumeSerialNumber, joined(facts.nFileIndexHigh, facts.nFileIndexLow)}};
}

std::optional<Status> status_by_name(const std::filesystem::path& path, Links links) {
  const DWORD flags = FILE_FLAG_BACKUP_SEMANTICS | (links == Links::kKeep ? FILE_FLAG_OPEN_REPARSE_POINT : 0);
  // Asking for no access gets past a lock.
  const HANDLE file = ::CreateFileW(path.c_str(), 0, kShareAll, nullptr, OPEN_EXISTING, flags, nullptr);
  if (file == INVALID_HANDLE_VALUE) return std::nullopt;
  std::optional<Status> status = status_of(descriptor_of(file));
  if (status && links == Links::kKeep && is_link(file)) status->is_regular = status->is_folder = false;
  close_handle(file);
  return status;
}

uint64_t current_user() { return 0; }

// Only an attempt tells: a folder's read-only attribute does not forbid writing in it.
bool is_writable(const std::filesystem::path&) { return true; }

void close(int descriptor) { ::CloseHandle(handle_of(descriptor)); }

// A file system that has no sparse files, such as exFAT, still fills a gap when a write lands behind it.
bool set_size_sparsely(int descriptor, int64_t size) {
  const HANDLE file = handle_of(descriptor);
  DWORD unused = 0;
  ::DeviceIoControl(file, FSCTL_SET_SPARSE, nullptr, 0, nullptr, 0, &unused, nullptr);
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = size;
  return ::SetFileInformationByHandle(file, FileEndOfFileInfo, &end, sizeof(end)) != 0;
}

bool flush(int descriptor) {
  if (::FlushFileBuffers(handle_of(descriptor)) != 0) return true;
  const DWORD cause = ::GetLastError();
  return cause == ERROR_INVALID_FUNCTION || cause == ERROR_NOT_SUPPORTED;  // the file system has no such call
}

bool flush_folder(const std::filesystem::path&) { return true; }

bool rename_if_free(const std::filesystem::path& from, const std::filesystem::path& to) {
  return ::MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_WRITE_THROUGH) != 0;
}

bool rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  return ::MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH) != 0;
}

bool means_held(const std::error_code& cause) {
  return means_in_use(cause) || cause.value() == ERROR_LOCK_VIOLATION || cause.value() == ERROR_USER_MAPPED_FILE;
}

// A file that is mapped, and has no handle left, passes. It cannot be replaced at once, but it can be moved aside.
bool can_replace(const std::filesystem::path& path) {
  const DWORD attributes = ::GetFileAttributesW(path.c_str());
  if (attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_READONLY) != 0) return false;
  const HANDLE file = ::CreateFileW(path.c_str(), DELETE, 0, nullptr, OPEN_EXISTING,
                                    FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_OPEN_REPARSE_POINT, nullptr);
  if (file == INVALID_HANDLE_VALUE) return !means_held(last_error());
  close_handle(file);
  return true;
}

Locking try_lock(int) { return Locking::kLocked; }

// Access is denied to a file whose removal is pending.
bool means_in_use(const std::error_code& cause) {
  return cause.value() == ERROR_SHARING_VIOLATION || cause.value() == ERROR_ACCESS_DENIED;
}

int64_t copy_directly(int, int64_t, int, int64_t, int64_t) { return 0; }

void start_write_back(int, Range) {}

bool wait_for_write_back(int, Range) { return true; }

bool flush_early(int) { return true; }

}  // namespace lorabake::os

#endif
