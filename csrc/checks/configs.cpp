#include "checks/configs.h"

#include "base/paths.h"
#include "base/phrases.h"
#include "base/text.h"
#include "checks/downloads.h"
#include "formats/json.h"

namespace lorabake {
namespace {

Error bad_config(const std::string& label, const std::string& problem) {
  return Error(code::kInvalidConfig, cat(label, " ", problem, "."));
}

struct Encoding {
  size_t width = 1;
  bool is_big_endian = false;

  // The character at the start; of size 0 if it is malformed.
  Character first_of(std::string_view bytes) const {
    if (width == 1) return first_character(bytes);
    const auto unit = [&](size_t at) {
      uint32_t value = at + width <= bytes.size() ? 0 : UINT32_MAX;
      for (size_t i = 0; i < width && value != UINT32_MAX; ++i) {
        value = value << 8U | static_cast<uint8_t>(bytes[at + (is_big_endian ? i : width - 1 - i)]);
      }
      return value;
    };
    const uint32_t first = unit(0);
    if (width == 2 && first >> 10U == 0x36 && unit(2) >> 10U == 0x37) {
      return {0x10000 + ((first & 0x3FFU) << 10U) + (unit(2) & 0x3FFU), 4};
    }
    return {first, first > 0x10FFFF || first >> 11U == 0x1B ? 0 : width};
  }
};

// JSON starts with an ASCII letter or a byte-order mark, so its first four bytes show the encoding (RFC 4627).
Encoding encoding_of(std::string_view content) {
  const auto is_zero = [content](size_t index) { return index < content.size() && content[index] == '\0'; };
  const bool is_big_endian = is_zero(0) || content.starts_with("\xFE\xFF");
  if (!is_big_endian && !is_zero(1) && !content.starts_with("\xFF\xFE")) return {};
  return {(is_big_endian ? is_zero(0) && is_zero(1) : is_zero(2) && is_zero(3)) ? 4U : 2U, is_big_endian};
}

}  // namespace

int64_t count_values(std::string_view json) {
  return std::ranges::count_if(json, [](char letter) { return letter == ',' || letter == '[' || letter == '{'; });
}

std::string read_config_bytes(const std::string& path, int64_t most_bytes) {
  if (paths::exists(path) && !paths::is_file(path)) throw bad_config(path, "is not a regular file");
  const std::shared_ptr<Source> file = Source::file(path);
  if (file->size() > most_bytes) {
    throw bad_config(path, cat("is over the limit of ", grouped(most_bytes), " bytes for such a file"));
  }
  std::string content(file->size(), '\0');
  file->read(0, file->size(), content.data());
  return content;
}

std::string config_text(std::string_view content, const std::string& label) {
  if (content.empty()) throw bad_config(label, "is empty. Download or save it again");
  if (const auto problem = diagnose_bad_download(content.substr(0, 1000))) throw bad_config(label, *problem);
  const Encoding encoding = encoding_of(content);
  std::string result;
  result.reserve(content.size() / encoding.width);
  for (size_t at = 0; at < content.size();) {
    const Character letter = encoding.first_of(content.substr(at));
    if (letter.size == 0) {
      throw bad_config(label,
                       text("is not text: byte ", at, " is not valid UTF-", 8 * encoding.width, ". Save it as UTF-8"));
    }
    if (at != 0 || letter.point != 0xFEFF) append_utf8(result, letter.point);
    at += letter.size;
  }
  result.erase(result.find_last_not_of(std::string_view("\0\x1A", 2)) + 1);  // which some Windows tools leave
  return result;
}

Value parse_config(std::string_view json, const std::string& label, int64_t most_values) {
  if (count_values(json) > most_values) {
    throw bad_config(label, cat("cannot be used: it is over the limit of ", grouped(most_values), " values"));
  }
  Value config;
  try {
    config = parse_json(json, label, JsonDialect::kPython);
  } catch (const Error& error) {
    throw Error(code::kInvalidConfig, sentence(error.what()));
  }
  if (!config.is_object()) throw bad_config(label, "must hold a JSON object, {...}, at its top level");
  return config;
}

}  // namespace lorabake
