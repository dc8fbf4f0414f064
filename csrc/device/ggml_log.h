// ggml gives the cause of a failure only to its log, among notes and failures that lorabake recovers from.
#pragma once

#include <string>

namespace lorabake {

// From this call on, ggml prints nothing but its last errors, and those only if it ends the process. A ggml that is
// shared with the host is left alone, and logs as the host has set it to.
void capture_ggml_log();

// The last errors since the previous call, in brackets and after a space, for the end of a message. Or nothing.
std::string take_ggml_errors();

}  // namespace lorabake
