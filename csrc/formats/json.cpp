#include "formats/json.h"

#include <charconv>
#include <cmath>
#include <sstream>

#include "base/limits.h"
#include "base/text.h"

namespace lorabake {
namespace {

bool is_space(char letter) { return letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t'; }
bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool stands_for_itself(char letter) { return static_cast<uint8_t>(letter) >= ' ' && letter != '"' && letter != '\\'; }

}  // namespace

JsonReader::JsonReader(std::string_view document, std::string label, JsonDialect dialect)
    : document_(document), label_(std::move(label)), dialect_(dialect) {
  if (!is_utf8(document_)) fail("it is not UTF-8");
}

void JsonReader::fail(std::string_view why) const {
  const std::string_view before = document_.substr(0, at_);
  const auto line = std::ranges::count(before, '\n') + 1;
  const std::string place = line == 1 ? text("byte ", at_) : text("line ", line, ", column ", at_ - before.rfind('\n'));
  throw Error(code::kInvalidFile, label_, " is not valid JSON: ", why, " (at ", place, ")");
}

// The next letter that is no space, or NUL at the end.
char JsonReader::peek() {
  while (at_ < document_.size() && is_space(document_[at_])) ++at_;
  return at_ < document_.size() ? document_[at_] : '\0';
}

char JsonReader::next() {
  if (at_ == document_.size()) fail("it ends early");
  return document_[at_++];
}

bool JsonReader::take(std::string_view word) {
  const bool found = document_.substr(at_).starts_with(word);
  if (found) at_ += word.size();
  return found;
}

void JsonReader::expect(char letter) {
  if (peek() != letter) fail(text("expected ", letter));
  ++at_;
}

// From the opening bracket or brace to the closing one.
template <class ReadItem>
void JsonReader::sequence(char closer, ReadItem read_item) {
  ++at_;
  limit::kJsonNesting.check(++depth_, label_);
  for (bool has_more = peek() != closer; has_more; has_more = peek() == ',' && take(",")) read_item();
  expect(closer);
  --depth_;
}

Value JsonReader::read(const Taker& take_member) {
  int64_t count = 0;
  return value(count, take_member);
}

bool JsonReader::read_items(const std::function<void()>& read_item) {
  if (peek() != '[') return false;
  sequence(']', std::cref(read_item));
  return true;
}

void JsonReader::skip() {
  if (peek() == '[') {
    sequence(']', [this] { skip(); });
  } else if (peek() == '{') {
    sequence('}', [this] {
      key();
      skip();
    });
  } else {
    read();
  }
}

void JsonReader::finish() {
  peek();
  if (at_ != document_.size()) fail("text follows its end");
}

std::string JsonReader::key() {
  std::string result = string();
  expect(':');
  return result;
}

Value JsonReader::value(int64_t& count, const Taker& take_member) {
  limit::kJsonValues.check(++count, label_);
  const char first = peek();
  if (first == '"') return {string()};
  if (dialect_ == JsonDialect::kPython) {
    if (take("NaN")) return {double{NAN}};
    if (take("Infinity")) return {HUGE_VAL};
    if (take("-Infinity")) return {-HUGE_VAL};
  }
  if (first == '-' || is_digit(first)) return number();
  if (first == '{') return {object(count, take_member)};
  if (first == '[') {
    Value::Array items;
    sequence(']', [&] { items.push_back(value(count)); });
    return {std::move(items)};
  }
  if (take("true")) return {true};
  if (take("false")) return {false};
  if (!take("null")) fail("expected a value");
  return {};
}

Value::Object JsonReader::object(int64_t& count, const Taker& take_member) {
  Value::Object members;
  sequence('}', [&] {
    Member& member = members.emplace_back(Member{key(), {}});
    if (take_member && take_member(member.key)) {
      limit::kJsonValues.check(++count, label_);
    } else {
      member.value = value(count);
    }
  });

  std::vector<const Member*> sorted;
  sorted.reserve(members.size());
  for (const Member& member : members) sorted.push_back(&member);
  std::ranges::sort(sorted, {}, &Member::key);
  const auto repeated = std::ranges::adjacent_find(sorted, [this](const Member* first, const Member* second) {
    return first->key == second->key && (dialect_ != JsonDialect::kPython || first->value != second->value);
  });
  if (repeated != sorted.end()) fail(text("the key ", (*repeated)->key.substr(0, limit::kName.most), " is repeated"));
  return members;
}

std::string JsonReader::string() {
  constexpr std::string_view kEscapes = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  expect('"');
  std::string result;
  while (true) {
    const size_t start = at_;
    while (at_ < document_.size() && stands_for_itself(document_[at_])) ++at_;
    result += document_.substr(start, at_ - start);
    const char letter = next();
    if (letter == '"') return result;
    if (letter != '\\') fail("a string holds a control character");
    if (take("u")) {
      const uint32_t unit = code_unit();
      if (dialect_ == JsonDialect::kFileNames && unit >= 0xDC80 && unit <= 0xDCFF) {
        result += static_cast<char>(unit - 0xDC00);
      } else {
        append_utf8(result, code_point(unit));
      }
    } else if (const size_t escape = kEscapes.find(next()); escape != std::string_view::npos) {
      result += kMeanings[escape];
    } else {
      fail("unknown escape");
    }
  }
}

uint32_t JsonReader::code_unit() {
  const std::string_view hex = document_.substr(at_, 4);
  uint32_t unit = 0;
  const char* end = std::from_chars(hex.data(), hex.data() + hex.size(), unit, 16).ptr;
  if (end - hex.data() != 4) fail("expected four hexadecimal digits");
  at_ += 4;
  return unit;
}

// UTF-16 spells a point above 0xFFFF as one unit from 0xD800 and one from 0xDC00, with ten bits in each.
uint32_t JsonReader::code_point(uint32_t first) {
  if (first < 0xD800 || first > 0xDFFF) return first;
  const uint32_t second = first < 0xDC00 && take("\\u") ? code_unit() : 0;
  if (second < 0xDC00 || second > 0xDFFF) fail("half a surrogate pair");
  return 0x10000 + ((first - 0xD800) << 10U) + (second - 0xDC00);
}

void JsonReader::digits() {
  const size_t start = at_;
  while (at_ < document_.size() && is_digit(document_[at_])) ++at_;
  if (at_ == start) fail("expected a digit");
}

Value JsonReader::number() {
  const size_t start = at_;
  take("-");
  if (!take("0")) digits();
  if (take(".")) digits();
  if (take("e") || take("E")) {
    if (!take("+")) take("-");
    digits();
  }
  const std::string_view token = document_.substr(start, at_ - start);
  int64_t integer = 0;
  const auto [stop, failure] = std::from_chars(token.data(), token.data() + token.size(), integer);
  if (failure == std::errc() && stop == token.data() + token.size()) return {integer};

  // Not every standard library has from_chars for reals, and strtod follows the host's locale. A stream is slow.
  limit::kJsonFractions.check(++fractions_, label_);
  std::istringstream stream{std::string(token)};
  stream.imbue(std::locale::classic());
  double real = 0;
  if (!(stream >> real)) fail("a number is too large");
  return {real};
}

Value parse_json(std::string_view document, std::string label, JsonDialect dialect) {
  JsonReader reader(document, std::move(label), dialect);
  Value result = reader.read();
  reader.finish();
  return result;
}

Value value_in(const Value& entry) {
  const auto* written = entry.as<std::string>();
  if (written == nullptr) return entry;
  if (*written == "None") return {};
  if (*written == "True" || *written == "False") return {*written == "True"};
  try {
    return parse_json(*written, "", JsonDialect::kPython);
  } catch (const Error&) {
    return entry;
  }
}

Value object_in(const Value& entry) {
  Value found = value_in(entry);
  return found.as<Value::Object>() != nullptr ? std::move(found) : Value();
}

}  // namespace lorabake
