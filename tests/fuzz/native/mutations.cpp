#include <algorithm>
#include <cstring>

#include "fuzzing.h"

namespace fuzz {
namespace {

constexpr uint64_t kOddNumbers[] = {
    0,         1,           2,           3,           4,           7,           8,           9,    12,
    16,        17,          31,          32,          33,          64,          256,         4097, 1U << 20U,
    1U << 31U, 1ULL << 32U, 1ULL << 40U, 1ULL << 48U, 1ULL << 62U, ~0ULL >> 1U, 1ULL << 63U, ~0ULL};

constexpr std::string_view kOddJson[] = {"null",
                                         "true",
                                         "false",
                                         "[]",
                                         "{}",
                                         "\"\"",
                                         "-1",
                                         "0.5",
                                         "1e999",
                                         "-0",
                                         "[[[[0]]]]",
                                         R"("\u0000")",
                                         R"("\ud83d\ude00")",
                                         R"("\udc00")",
                                         R"("\u009b\u202e")"};

constexpr std::string_view kOddMembers[] = {R"("transposed":true,)",
                                            R"("stacked":true,)",
                                            R"("grows":"rows",)",
                                            R"("grows":"columns",)",
                                            R"("width":16,)",
                                            R"("added":2,)",
                                            R"("rows":{"start":0,"length":8,"from":0},)",
                                            R"("columns":{"start":8,"length":8,"order":0},)",
                                            R"("__metadata__":{"a":"b"},)"};

template <class Options>
auto any_of(const Options& options, Random& random) {
  return std::data(options)[random() % std::size(options)];
}

// Of a value or a key, and only roughly if the text is no longer JSON.
std::string_view value_at(std::string_view text, size_t start) {
  int depth = 0;
  bool is_in_string = false;
  size_t end = start;
  for (; end < text.size(); ++end) {
    const char letter = text[end];
    if (letter == '"' && (end == 0 || text[end - 1] != '\\')) is_in_string = !is_in_string;
    if (is_in_string) continue;
    if (depth == 0 && std::string_view(",:]}").find(letter) != std::string_view::npos) break;
    depth += int{letter == '[' || letter == '{'} - int{letter == ']' || letter == '}'};
  }
  return text.substr(start, end - start);
}

// One that begins with any of these letters, or else nothing at the end of the text.
std::string_view any_value(std::string_view text, std::string_view first_letters, Random& random) {
  for (size_t at = text.find_first_of(first_letters, random() % (text.size() + 1)); at != std::string_view::npos;
       at = text.find_first_of(first_letters, at + 1)) {
    if (at > 0 && std::string_view(",:[{\n ").find(text[at - 1]) != std::string_view::npos) return value_at(text, at);
  }
  return text.substr(text.size());
}

}  // namespace

std::string random_bytes(Random& random, size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

void mutate_bytes(std::string& input, Random& random) {
  if (input.empty()) return;
  const size_t at = random() % input.size();
  const uint64_t number = any_of(kOddNumbers, random);
  switch (random() % 8) {
    case 0:
      input.erase(at, 1U << random() % 6);
      break;
    case 1:
      input.insert(at, input.substr(random() % input.size(), 1U << random() % 6));
      break;
    case 2:
    case 3:
      std::memcpy(&input[at], &number, std::min<size_t>(input.size() - at, 1U << random() % 4));
      break;
    default:
      input[at] = static_cast<char>(input[at] + (random() % 2 == 0 ? 1 : random()));
  }
}

void mutate_json(std::string& input, Random& random) {
  constexpr std::string_view kDigits = "0123456789";
  const std::string_view kind =
      any_of(std::initializer_list<std::string_view>{kDigits, kDigits, "\"", "[", "{"}, random);
  const std::string_view old = any_value(input, kind, random);
  std::string replacement;
  switch (random() % 8) {
    case 0:
      replacement = any_of(kOddJson, random);
      break;
    case 1:
      replacement.append(old).append(",").append(old);
      break;
    case 2:
      if (old.starts_with('{')) replacement.append("{").append(any_of(kOddMembers, random)).append(old.substr(1));
      break;
    default:
      replacement = kind == kDigits && random() % 4 != 0 ? std::to_string(any_of(kOddNumbers, random))
                                                         : std::string(any_value(input, kind, random));
  }
  if (!replacement.empty()) input.replace(old.data() - input.data(), old.size(), replacement);
}

}  // namespace fuzz
