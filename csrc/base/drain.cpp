#include "base/drain.h"

#ifdef __linux__
#include <fcntl.h>

#include <cerrno>
#include <system_error>

#include "base/cancellation.h"
#include "base/error.h"
#endif

namespace lorabake {

#ifdef __linux__
void drain(int descriptor, int64_t size, const std::string& label) {
  constexpr int64_t kStep = int64_t{4} << 20;
  constexpr unsigned kWriteAndWait = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  for (int64_t offset = 0; offset < size; offset += kStep) {
    cancellation_point();
    ::sync_file_range(descriptor, offset + kStep, kStep, SYNC_FILE_RANGE_WRITE);  // so that the disk is never idle
    if (::sync_file_range(descriptor, offset, kStep, kWriteAndWait) == 0) continue;
    // The kernel reports a lost write only once, so the flush would not. These others mean that the call is not there.
    const int number = errno;
    if (number == ENOSYS || number == EINVAL || number == EPERM || number == EOPNOTSUPP || number == EINTR) return;
    throw Error(code::kIoError, "cannot write ", label, ": ", std::generic_category().message(number));
  }
}
#else
void drain(int /*descriptor*/, int64_t /*size*/, const std::string& /*label*/) {}
#endif

}  // namespace lorabake
