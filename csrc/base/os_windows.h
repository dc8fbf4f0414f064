// The Windows API, for the few files that call it.
#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

namespace lorabake::os {

// INVALID_HANDLE_VALUE is -1.
inline int descriptor_of(HANDLE handle) { return HandleToLong(handle); }
inline HANDLE handle_of(int descriptor) { return LongToHandle(descriptor); }

inline constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

}  // namespace lorabake::os
