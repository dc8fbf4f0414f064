// Checking and escaping text from untrusted files.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lorabake {

struct Character {
  uint32_t point = 0;
  size_t size = 0;  // 0: not UTF-8
};

// Of bytes that are not empty.
Character first_character(std::string_view bytes);
void append_utf8(std::string& out, uint32_t point);

bool is_utf8(std::string_view bytes);
// With its ASCII letters in lower case, whatever the locale.
std::string lower_case(std::string_view bytes);

// Whether it is UTF-8 with nothing that a terminal would obey: no control code, line break or direction override.
bool is_printable(std::string_view bytes);
// With all else spelled out byte by byte, as in \x1b.
std::string printable(std::string_view bytes);
// The same, with no memory but `out`, which holds at least 8 bytes. The result ends in NUL. A text that does not fit
// loses its middle, since a message ends with the remedy.
void write_printable(std::string_view bytes, std::span<char> out);

}  // namespace lorabake
