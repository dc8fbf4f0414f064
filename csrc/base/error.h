// The one exception of the core, its warnings and their remedies. The bindings and the C API translate them.
#pragma once

#include <cstdint>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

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
inline constexpr std::string_view kAdapterLost = "adapter_lost";
inline constexpr std::string_view kOutputExists = "output_exists";
inline constexpr std::string_view kOutOfMemory = "out_of_memory";
inline constexpr std::string_view kCancelled = "cancelled";
}  // namespace code

// What a user can do about a problem, where the words depend on who called. No message of the core names a flag or an
// option: python/lorabake/_base/remedies.py and c_api/wording.cpp word these codes. Each comment gives the value.
namespace remedy {
inline constexpr std::string_view kLowerStrength = "lower_strength";
inline constexpr std::string_view kWiderType = "wider_type";
inline constexpr std::string_view kImatrix = "imatrix";
inline constexpr std::string_view kCpuBackend = "cpu_backend";
inline constexpr std::string_view kCheckDriver = "check_driver";
inline constexpr std::string_view kOverwrite = "overwrite";
inline constexpr std::string_view kSwapInputs = "swap_inputs";
inline constexpr std::string_view kGiveConfig = "give_config";    // the name of the adapter's config file
inline constexpr std::string_view kWriteConfig = "write_config";  // the JSON of a config that gives scale 1
inline constexpr std::string_view kGiveScale = "give_scale";      // the name of the missing scale tensor
inline constexpr std::string_view kGiveMetadata = "give_metadata";
inline constexpr std::string_view kRestoreQkvScale = "restore_qkv_scale";
inline constexpr std::string_view kMergedType = "merged_type";  // the type
inline constexpr std::string_view kAutoRounding = "auto_rounding";
inline constexpr std::string_view kCalibrateAuto = "calibrate_auto";
inline constexpr std::string_view kGiveModel = "give_model";  // its role
inline constexpr std::string_view kHighNoise = "high_noise";  // that model's role
inline constexpr std::string_view kSkipUnmatched = "skip_unmatched";
inline constexpr std::string_view kNameMap = "name_map";
inline constexpr std::string_view kGrowFolder = "grow_folder";
inline constexpr std::string_view kVoxCpmFiles = "voxcpm_files";
inline constexpr std::string_view kInWords = "in_words";  // a phrase that reads the same in every front end
// For what only the C library cannot do.
inline constexpr std::string_view kConvertAdapter = "convert_adapter";
inline constexpr std::string_view kUseCommand = "use_command";
}  // namespace remedy

struct Remedy {
  std::string_view code;  // one of the constants above
  std::string value;

  bool operator==(const Remedy&) const = default;
};

// Alternatives, the best first.
using Remedies = std::vector<Remedy>;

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

  // The same error with one more remedy.
  Error with(std::string_view remedy_code, std::string value = {}) const {
    Remedies extended = remedies();
    extended.push_back({remedy_code, std::move(value)});
    Error result = *this;
    result.remedies_ = std::make_shared<const Remedies>(std::move(extended));
    return result;
  }

  std::string_view code() const { return code_; }
  Remedies remedies() const { return remedies_ ? *remedies_ : Remedies(); }

 private:
  // A name from a file may hold one, and would end `what()` before the cause.
  static std::string without_nul(std::string message) {
    for (char& letter : message) letter = letter == '\0' ? '?' : letter;
    return message;
  }

  std::string_view code_;
  std::shared_ptr<const Remedies> remedies_;  // shared, since copying an exception must not throw
};

// A doubt that does not stop a merge, or a part of an error's message.
struct Warning {
  // The parts are joined into the message.
  template <class... Parts>
  explicit Warning(const std::string& subject, const Parts&... parts) : message(text(subject, parts...)) {}

  // The same warning with one more remedy.
  Warning with(std::string_view remedy_code, std::string value = {}) const {
    Warning result = *this;
    result.remedies.push_back({remedy_code, std::move(value)});
    return result;
  }

  Warning after(const std::string& preface) const {
    Warning result = *this;
    result.message.insert(0, preface);
    return result;
  }

  Error as_error(std::string_view code) const {
    Error error(code, message);
    for (const Remedy& remedy : remedies) error = error.with(remedy.code, remedy.value);
    return error;
  }

  bool operator==(const Warning&) const = default;

  std::string message;
  Remedies remedies;
};

using Warnings = std::vector<Warning>;

}  // namespace lorabake
