#include "device/ggml_log.h"

#include <ggml.h>

#include <cstdio>
#include <mutex>
#include <vector>

namespace lorabake {
namespace {

#ifdef LORABAKE_SHARED_GGML
constexpr bool kIsLogTheHosts = true;
#else
constexpr bool kIsLogTheHosts = false;
#endif

// One failure of CUDA takes three.
constexpr size_t kMaxLines = 4;

std::mutex mutex;
std::vector<std::string> lines;

void keep_error(ggml_log_level level, const char* message, void* /*user_data*/) {
  if (level != GGML_LOG_LEVEL_ERROR) return;
  std::string line = message;
  line.erase(line.find_last_not_of(" \n") + 1).erase(0, line.find_first_not_of(' '));
  const std::scoped_lock lock(mutex);
  if (lines.size() == kMaxLines) lines.erase(lines.begin());
  lines.push_back(std::move(line));
}

void print_cause(const char* message) {
  static_cast<void>(
      std::fprintf(stderr, "lorabake: ggml ends the process: %s%s\n", message, take_ggml_errors().c_str()));
}

}  // namespace

void capture_ggml_log() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (kIsLogTheHosts) return;
    ggml_log_set(keep_error, nullptr);
    ggml_set_abort_callback(print_cause);
  });
}

std::string take_ggml_errors() {
  const std::scoped_lock lock(mutex);
  std::string joined;
  for (const std::string& line : lines) joined += (joined.empty() ? " (" : "; ") + line;
  lines.clear();
  return joined.empty() ? joined : joined + ")";
}

}  // namespace lorabake
