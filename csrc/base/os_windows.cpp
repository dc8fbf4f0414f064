#include "base/os.h"

#ifdef _WIN32

#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

#include <cstring>
#include <vector>

#include "base/os_staging.h"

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

// By its handle, since the lock forbids a rename by name.
bool rename(int descriptor, const std::filesystem::path& to, bool replaces) {
  std::error_code unknown;
  const std::wstring name = std::filesystem::absolute(to, unknown).native();
  const size_t name_bytes = name.size() * sizeof(wchar_t);
  std::vector<uint8_t> storage(sizeof(FILE_RENAME_INFO) + name_bytes);
  auto* request = reinterpret_cast<FILE_RENAME_INFO*>(storage.data());
  request->ReplaceIfExists = replaces;
  request->FileNameLength = static_cast<DWORD>(name_bytes);
  std::memcpy(storage.data() + offsetof(FILE_RENAME_INFO, FileName), name.data(), name_bytes);
  return ::SetFileInformationByHandle(handle_of(descriptor), FileRenameInfo, request, storage.size()) != 0;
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
  return Status{(facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) == 0,
                static_cast<int64_t>(joined(facts.nFileSizeHigh, facts.nFileSizeLow)),
                joined(facts.ftLastWriteTime.dwHighDateTime, facts.ftLastWriteTime.dwLowDateTime)};
}

void close(int descriptor) { ::CloseHandle(handle_of(descriptor)); }

std::optional<FileId> id_of(int descriptor) {
  BY_HANDLE_FILE_INFORMATION facts{};
  if (::GetFileInformationByHandle(handle_of(descriptor), &facts) == 0) return std::nullopt;
  return FileId{facts.dwVolumeSerialNumber, joined(facts.nFileIndexHigh, facts.nFileIndexLow)};
}

std::optional<FileId> id_at(const std::filesystem::path& path) {
  // Asking for no access gets past a lock.
  const HANDLE file =
      ::CreateFileW(path.c_str(), 0, kShareAll, nullptr, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (file == INVALID_HANDLE_VALUE) return std::nullopt;
  const std::optional<FileId> id = id_of(descriptor_of(file));
  close_handle(file);
  return id;
}

// The lock is that nobody else may write, rename or remove the file.
int create_locked(const std::filesystem::path& path) {
  return descriptor_of(::CreateFileW(path.c_str(), GENERIC_WRITE | FILE_READ_ATTRIBUTES | DELETE, FILE_SHARE_READ,
                                     nullptr, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr));
}

void remove_unless_locked(const std::filesystem::path& path) { ::DeleteFileW(path.c_str()); }

void remove_locked(int descriptor, const std::filesystem::path& path) {
  close(descriptor);
  remove_unless_locked(path);  // if the name is another run's by now, its lock stops this
}

bool flush(int descriptor) { return ::FlushFileBuffers(handle_of(descriptor)) != 0; }

bool rename_locked(int descriptor, const std::filesystem::path& /*from*/, const std::filesystem::path& to) {
  return rename(descriptor, to, true);
}

bool rename_locked_if_free(int descriptor, const std::filesystem::path& /*from*/, const std::filesystem::path& to) {
  return rename(descriptor, to, false);
}

void flush_folder(const std::filesystem::path&) {}

int64_t copy_directly(int, int64_t, int, int64_t, int64_t) { return 0; }

void start_write_back(int, Range) {}

}  // namespace lorabake::os

#endif
