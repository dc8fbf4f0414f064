// The one exception of the core. The bindings and the C API translate it.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace lorabake {

// Stable words for programs. python/lorabake/_base/errors.py lists the same ones, with their meanings.
namespace code {
inline constexpr std::string_view kInvalidArgument = "invalid_argument";
inline constexpr std::string_view kNotFound = "not_found";
inline constexpr std::string_view kIoError = "io_error";
inline constexpr std::string_view kInvalidFile = "invalid_file";
inline constexpr std::string_view kTruncated = "truncated";
inline constexpr std::string_view kInvalidConfig = "invalid_config";
inline constexpr std::string_view kUnsupported = "unsupported";
inline constexpr std::string_view kWrongModel = "wrong_model";
inline constexpr std::string_view kUnmatchedKeys = "unmatched_keys";
inline constexpr std::string_view kShapeMismatch = "shape_mismatch";
inline constexpr std::string_view kIncompleteAdapter = "incomplete_adapter";
inline constexpr std::string_view kNotFinite = "not_finite";
inline constexpr std::string_view kOverflow = "overflow";
inline constexpr std::string_view kOutOfMemory = "out_of_memory";
}  // namespace code

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

class Error : public std::runtime_error {
 public:
  // `code` is one of the constants above; the parts are joined into the message.
  template <class... Parts>
  explicit Error(std::string_view code, const Parts&... parts)
      : std::runtime_error(without_nul(text(parts...))), code_(code) {}

  std::string_view code() const { return code_; }

 private:
  // A name from a file may hold one, and would end `what()` before the cause.
  static std::string without_nul(std::string message) {
    for (char& letter : message) letter = letter == '\0' ? '?' : letter;
    return message;
  }

  std::string_view code_;
};

}  // namespace lorabake
