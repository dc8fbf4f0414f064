#include "base/text.h"

#include <algorithm>
#include <cstdint>

#include "base/range.h"

namespace lorabake {
namespace {

constexpr size_t kEscapeSize = 4;

// ASCII's and Latin-1's control codes, then Unicode's marks of direction and its line and paragraph separators.
constexpr Range kUnprintable[] = {{0, 0x20},        {0x7F, 0xA0},     {0x61C, 0x61D},
                                  {0x200E, 0x2010}, {0x2028, 0x202F}, {0x2066, 0x206A}};

// The size of the first character, or 0 if it cannot be shown.
size_t printable_size(std::string_view bytes) {
  if (bytes.front() >= ' ' && bytes.front() <= '~') return 1;
  const Character first = first_character(bytes);
  const auto holds_it = [&](Range range) { return range.contains(first.point); };
  return std::ranges::any_of(kUnprintable, holds_it) ? 0 : first.size;
}

// Calls show(text) for each character, or for each byte's escape.
template <class Show>
void spell_out(std::string_view bytes, Show show) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  while (!bytes.empty()) {
    const size_t size = printable_size(bytes);
    const auto byte = static_cast<uint8_t>(bytes.front());
    const char escape[kEscapeSize] = {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    show(size > 0 ? bytes.substr(0, size) : std::string_view(escape, kEscapeSize));
    bytes.remove_prefix(std::max<size_t>(size, 1));
  }
}

template <class Measure>
bool all_characters(std::string_view bytes, Measure size_of_first) {
  while (!bytes.empty()) {
    const size_t size = size_of_first(bytes);
    if (size == 0) return false;
    bytes.remove_prefix(size);
  }
  return true;
}

}  // namespace

Character first_character(std::string_view bytes) {
  constexpr uint32_t kSmallest[] = {0, 0x80, 0x800, 0x10000};
  const uint32_t lead = static_cast<uint8_t>(bytes.front());
  if (lead < 0x80) return {lead, 1};
  const uint32_t trailing = int{lead >= 0xC0} + int{lead >= 0xE0} + int{lead >= 0xF0};
  if (trailing == 0 || lead >= 0xF8 || bytes.size() <= trailing) return {};
  uint32_t point = lead & (0x3FU >> trailing);
  for (const char byte : bytes.substr(1, trailing)) {
    if ((byte & 0xC0U) != 0x80) return {};
    point = point << 6U | (byte & 0x3FU);
  }
  if (point < kSmallest[trailing] || point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF)) return {};
  return {point, trailing + 1};
}

void append_utf8(std::string& out, uint32_t point) {
  constexpr uint32_t kLeads[] = {0x00, 0xC0, 0xE0, 0xF0};
  const uint32_t trailing = int{point >= 0x80} + int{point >= 0x800} + int{point >= 0x10000};
  out += static_cast<char>(kLeads[trailing] | point >> (6 * trailing));
  for (uint32_t i = trailing; i-- > 0;) out += static_cast<char>(0x80U | (point >> (6 * i) & 0x3FU));
}

bool is_utf8(std::string_view bytes) {
  return all_characters(bytes, [](std::string_view rest) { return first_character(rest).size; });
}

std::string lower_case(std::string_view bytes) {
  std::string result(bytes);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

bool is_printable(std::string_view bytes) { return all_characters(bytes, printable_size); }

std::string printable(std::string_view bytes) {
  if (is_printable(bytes)) return std::string(bytes);
  std::string result;
  spell_out(bytes, [&](std::string_view piece) { result += piece; });
  return result;
}

void write_printable(std::string_view bytes, std::span<char> out) {
  constexpr std::string_view kGap = "...";
  size_t whole = 0;
  spell_out(bytes, [&](std::string_view piece) { whole += piece.size(); });
  const size_t kept_at_each_end = whole < out.size() ? whole : (out.size() - 1 - kGap.size()) / 2;

  char* next = out.data();
  size_t begin = 0;
  spell_out(bytes, [&](std::string_view piece) {
    if (begin + piece.size() <= kept_at_each_end || begin >= whole - kept_at_each_end) {
      next = std::ranges::copy(piece, next).out;
    } else if (begin <= kept_at_each_end) {
      next = std::ranges::copy(kGap, next).out;
    }
    begin += piece.size();
  });
  *next = '\0';
}

}  // namespace lorabake
