// Phrases that many messages share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/names.h"

namespace lorabake {

// With commas between its thousands.
std::string grouped(int64_t number);
// "1 key", "1,200 keys"
std::string counted(int64_t count, std::string_view noun);
std::string with_decimals(double number, int decimals);
std::string percent(double fraction, int decimals = 0);

// The first name, and how many follow it.
std::string first_of(const Names& names);
// The first few names in sorted order, and how many follow them.
std::string listed(Names names);
// With a full stop, unless it has its end.
std::string sentence(std::string words);

}  // namespace lorabake
