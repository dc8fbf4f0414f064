#pragma once

#include <cstdint>
#include <string>

namespace lorabake {

// Waits until a file's data has gone to the disk, with cancellation points. The flush that must follow cannot be
// interrupted, and on a slow disk would otherwise take minutes. Does nothing on systems other than Linux.
void drain(int descriptor, int64_t size, const std::string& label);

}  // namespace lorabake
