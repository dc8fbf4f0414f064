// A regular expression, compiled for the matcher in pattern.cpp.
#pragma once

#include <bitset>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "base/range.h"

namespace lorabake {

// Its text continues "The pattern P ...".
struct PatternError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace lorabake

namespace lorabake::patterns {

inline constexpr int64_t kLargestProgram = 200'000;

struct Letters {
  std::bitset<128> ascii;
  std::vector<Range> others;
  bool has_others_inverted = false;

  bool contains(uint32_t point) const;
};

enum class Op : uint8_t {
  kLetter,  // one of `letters[first]`
  kBranch,  // go on at `first`, and if that fails, at `second`
  kJump,    // to `first`
  kSave,    // the position, as bound `first`
  kAnchor,  // `first` is one of ^ $ Z b B
  kLook,    // the steps up to `first` must match here, or end here if `second`, their most letters, is not -1
  kLookNot,
  kDone,
};

struct Step {
  Op op = Op::kDone;
  int first = 0;
  int second = 0;
  int branches = 0;  // how many come before it
};

struct Program {
  std::vector<Step> steps;
  std::vector<Letters> letters;
  int groups = 1;
  std::bitset<256> first_bytes;  // with which a match can start; all, if it can be empty
};

// Takes what it writes out from `size_left`. Throws `PatternError`.
Program compile(std::string_view expression, int64_t& size_left);

bool is_word(uint32_t point);

}  // namespace lorabake::patterns
