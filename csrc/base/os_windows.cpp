#include "base/os.h"

#ifdef _WIN32

#include "base/os_windows.h"

namespace lorabake::os {
namespace {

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
  const DWORD cause = ::GetLastError();
  ::CloseHandle(request.hEvent);
  ::SetLastError(cause);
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
  const auto joined = [](DWORD high, DWORD low) { return uint64_t{high} << 32 | low; };
  return Status{(facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) == 0,
                static_cast<int64_t>(joined(facts.nFileSizeHigh, facts.nFileSizeLow)),
                joined(facts.ftLastWriteTime.dwHighDateTime, facts.ftLastWriteTime.dwLowDateTime)};
}

void close(int descriptor) { ::CloseHandle(handle_of(descriptor)); }

int64_t copy_directly(int, int64_t, int, int64_t, int64_t) { return 0; }

void start_write_back(int, Range) {}

}  // namespace lorabake::os

#endif
