#include "formats/json.h"

#include <charconv>
#include <sstream>

#include "base/error.h"

namespace lorabake {
namespace {

constexpr int kDeepest = 64;
constexpr int64_t kMostValues = 4'000'000;

void append_utf8(std::string& out, uint32_t point) {
  constexpr uint32_t kLeads[] = {0x00, 0xC0, 0xE0, 0xF0};
  const uint32_t trailing = int{point >= 0x80} + int{point >= 0x800} + int{point >= 0x10000};
  out += static_cast<char>(kLeads[trailing] | point >> (6 * trailing));
  for (uint32_t i = trailing; i-- > 0;) out += static_cast<char>(0x80U | (point >> (6 * i) & 0x3FU));
}

class Parser {
 public:
  Parser(std::string_view document, const std::string& label) : document_(document), label_(label) {}

  Value whole() {
    if (!is_utf8(document_)) throw invalid("it is not UTF-8");
    Value result = value(0);
    skip_space();
    if (at_ != document_.size()) throw invalid("text follows its end");
    return result;
  }

 private:
  Error invalid(std::string_view why) const {
    return Error(code::kInvalidFile, label_, " is not valid JSON: ", why, " (at byte ", at_, ")");
  }

  void skip_space() { at_ = std::min(document_.find_first_not_of(" \t\r\n", at_), document_.size()); }

  bool take_exactly(std::string_view word) {
    const bool found = document_.substr(at_).starts_with(word);
    if (found) at_ += word.size();
    return found;
  }

  bool take(std::string_view word) {
    skip_space();
    return take_exactly(word);
  }

  void expect(std::string_view word) {
    if (!take(word)) throw invalid(text("expected ", word));
  }

  char next() {
    if (at_ == document_.size()) throw invalid("it ends early");
    return document_[at_++];
  }

  Value value(int depth) {
    if (depth > kDeepest) throw invalid("it is nested too deeply");
    if (++values_ > kMostValues) throw invalid("it holds too many values");
    if (take("\"")) return {string()};
    if (take("{")) return {object(depth)};
    if (take("[")) return {array(depth)};
    if (take("true")) return {true};
    if (take("false")) return {false};
    if (take("null")) return {};
    return number();
  }

  Value::Array array(int depth) {
    Value::Array items;
    if (take("]")) return items;
    for (bool more = true; more; more = take(",")) items.push_back(value(depth + 1));
    expect("]");
    return items;
  }

  Value::Object object(int depth) {
    Value::Object members;
    if (take("}")) return members;
    for (bool more = true; more; more = take(",")) {
      expect("\"");
      std::string key = string();
      expect(":");
      members.push_back({std::move(key), value(depth + 1)});
    }
    expect("}");

    std::vector<std::string_view> keys;
    keys.reserve(members.size());
    for (const auto& member : members) keys.emplace_back(member.key);
    std::ranges::sort(keys);
    const auto repeated = std::ranges::adjacent_find(keys);
    if (repeated != keys.end()) throw invalid(text("the key ", *repeated, " is repeated"));
    return members;
  }

  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
    std::string result;
    for (char letter = next(); letter != '"'; letter = next()) {
      if (static_cast<uint8_t>(letter) < ' ') throw invalid("a string holds a control character");
      if (letter != '\\') {
        result += letter;
      } else if (take_exactly("u")) {
        append_utf8(result, code_point());
      } else if (const size_t escape = kEscapes.find(next()); escape != std::string_view::npos) {
        result += kMeanings[escape];
      } else {
        throw invalid("unknown escape");
      }
    }
    return result;
  }

  uint32_t code_unit() {
    const std::string_view digits = document_.substr(at_, 4);
    uint32_t unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.data() != 4) throw invalid("expected four hexadecimal digits");
    at_ += 4;
    return unit;
  }

  // UTF-16 spells a point above 0xFFFF as one unit from 0xD800 and one from 0xDC00, with ten bits in each.
  uint32_t code_point() {
    const uint32_t first = code_unit();
    if (first < 0xD800 || first > 0xDFFF) return first;
    const uint32_t second = first < 0xDC00 && take_exactly("\\u") ? code_unit() : 0;
    if (second < 0xDC00 || second > 0xDFFF) throw invalid("half a surrogate pair");
    return 0x10000 + ((first - 0xD800) << 10U) + (second - 0xDC00);
  }

  Value number() {
    const size_t end = std::min(document_.find_first_not_of("+-.0123456789eE", at_), document_.size());
    const std::string_view token = document_.substr(at_, end - at_);
    at_ = end;
    int64_t integer = 0;
    const auto [stop, failure] = std::from_chars(token.data(), token.data() + token.size(), integer);
    if (failure == std::errc() && stop == token.data() + token.size()) return {integer};

    // Not every standard library has from_chars for reals, and strtod follows the host's locale.
    std::istringstream stream{std::string(token)};
    stream.imbue(std::locale::classic());
    double real = 0;
    if (!(stream >> real) || !stream.eof()) throw invalid("expected a value");
    return {real};
  }

  std::string_view document_;
  const std::string& label_;
  size_t at_ = 0;
  int64_t values_ = 0;
};

}  // namespace

Value parse_json(std::string_view document, const std::string& label) { return Parser(document, label).whole(); }

bool is_utf8(std::string_view bytes) {
  constexpr uint32_t kSmallest[] = {0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < bytes.size();) {
    const uint32_t lead = static_cast<uint8_t>(bytes[at++]);
    if (lead < 0x80) continue;
    const uint32_t trailing = int{lead >= 0xC0} + int{lead >= 0xE0} + int{lead >= 0xF0};
    if (trailing == 0 || lead >= 0xF8 || bytes.size() - at < trailing) return false;
    uint32_t point = lead & (0x3FU >> trailing);
    for (uint32_t i = 0; i < trailing; ++i) {
      const uint32_t byte = static_cast<uint8_t>(bytes[at++]);
      if ((byte & 0xC0U) != 0x80) return false;
      point = point << 6U | (byte & 0x3FU);
    }
    if (point < kSmallest[trailing] || point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF)) return false;
  }
  return true;
}

}  // namespace lorabake
