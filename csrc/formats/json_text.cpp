#include "formats/json_text.h"

#include <cmath>
#include <iomanip>

#include "base/error.h"
#include "base/text.h"

namespace lorabake {
namespace {

// Streams, since not every standard library has to_chars for reals.
template <class Real>
Real parsed(const std::string& digits) {
  std::istringstream stream(digits);
  stream.imbue(std::locale::classic());
  Real number = 0;
  stream >> number;
  return number;
}

template <class Real>
std::string shortest(Real number) {
  for (int precision = std::numeric_limits<Real>::digits10;; ++precision) {
    std::string digits = text(std::setprecision(precision), number);
    if (parsed<Real>(digits) == number || precision == std::numeric_limits<Real>::max_digits10) return digits;
  }
}

std::string real_text(double number) {
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number < 0 ? "-Infinity" : "Infinity";
  const std::string digits = shortest(number);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

void write_unit(uint32_t unit, std::string& out) {
  out += "\\u";
  for (int shift = 12; shift >= 0; shift -= 4) out += "0123456789abcdef"[unit >> shift & 15U];
}

void write_string(std::string_view bytes, std::string& out) {
  constexpr std::string_view kMeanings = "\"\\\b\f\n\r\t";
  out += '"';
  while (!bytes.empty()) {
    const Character letter = first_character(bytes);
    const uint32_t point = letter.size == 0 ? 0xFFFD : letter.point;
    if (const size_t escape = kMeanings.find(bytes.front()); escape != std::string_view::npos) {
      out += {'\\', "\"\\bfnrt"[escape]};
    } else if (point >= ' ' && point <= '~') {
      out += bytes.front();
    } else if (point < 0x10000) {
      write_unit(point, out);
    } else {
      write_unit(0xD800 + ((point - 0x10000) >> 10U), out);
      write_unit(0xDC00 + (point & 0x3FFU), out);
    }
    bytes.remove_prefix(std::max<size_t>(letter.size, 1));
  }
  out += '"';
}

// Stops soon after `most` bytes.
void write(const Value& value, std::string_view space, size_t most, std::string& out) {
  if (const auto* string = value.as<std::string>()) {
    write_string(std::string_view(*string).substr(0, most), out);
  } else if (const auto* items = value.as<Value::Array>()) {
    out += '[';
    for (size_t i = 0; i < items->size() && out.size() <= most; ++i) {
      if (i > 0) out.append(",").append(space);
      write((*items)[i], space, most, out);
    }
    out += ']';
  } else if (const auto* members = value.as<Value::Object>()) {
    out += '{';
    for (size_t i = 0; i < members->size() && out.size() <= most; ++i) {
      if (i > 0) out.append(",").append(space);
      write_string((*members)[i].key, out);
      write((*members)[i].value, space, most, out.append(":").append(space));
    }
    out += '}';
  } else if (const auto* integer = value.as<int64_t>()) {
    out += std::to_string(*integer);
  } else if (const auto* real = value.as<double>()) {
    out += real_text(*real);
  } else {
    out += value.is_null() ? "null" : value.is_truthy() ? "true" : "false";
  }
}

}  // namespace

std::string to_json(const Value& value, Spacing spacing) {
  std::string out;
  write(value, spacing == Spacing::kLoose ? " " : "", std::string::npos, out);
  return out;
}

std::string quoted(const Value& value) {
  constexpr size_t kLongest = 120;
  std::string out;
  write(value, " ", kLongest, out);
  return out.size() <= kLongest ? out : out.substr(0, kLongest - 3) + "...";
}

std::string quoted_name(std::string_view name) { return quoted(Value{std::string(name)}); }

std::string as_python_text(const Value& value) {
  if (value.is_null()) return "None";
  if (const auto* truth = value.as<bool>()) return *truth ? "True" : "False";
  return value.as<std::string>() != nullptr ? value.text() : to_json(value, Spacing::kLoose);
}

double as_written(float number) { return std::isfinite(number) ? parsed<double>(shortest(number)) : number; }

}  // namespace lorabake
