#include "base/phrases.h"

#include <iomanip>

#include "base/error.h"

namespace lorabake {

std::string grouped(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > (number < 0 ? 1 : 0); at -= 3) digits.insert(digits.begin() + at, ',');
  return digits;
}

std::string counted(int64_t count, std::string_view noun) {
  return cat(grouped(count), " ", noun, count == 1 ? "" : "s");
}

std::string with_decimals(double number, int decimals) { return text(std::fixed, std::setprecision(decimals), number); }

std::string percent(double fraction, int decimals) { return with_decimals(100 * fraction, decimals) + "%"; }

std::string first_of(const Names& names) {
  return names.size() == 1 ? names.front() : cat(names.front(), " and ", grouped(std::ssize(names) - 1), " more");
}

std::string listed(Names names) {
  constexpr size_t kLongest = 5;
  const size_t count = names.size();
  std::ranges::sort(names);
  names.resize(std::min(count, kLongest));
  return joined(names, ", ") + (count > kLongest ? text(" and ", count - kLongest, " more") : "");
}

std::string sentence(std::string words) {
  if (!ends_with_any(words, {".", "?"})) words += '.';
  return words;
}

}  // namespace lorabake
