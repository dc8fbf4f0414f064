#include "base/pattern_program.h"

#include <charconv>
#include <optional>

#include "base/phrases.h"
#include "base/text.h"

namespace lorabake::patterns {
namespace {

constexpr int kEndless = 1 << 20;
constexpr int kDeepest = 100;
constexpr uint32_t kBeyondUnicode = 0x110000;

struct Node {
  enum Kind : uint8_t { kStep, kSequence, kChoice, kRepeat, kGroup, kLookAround };

  Kind kind = kSequence;
  Step step = {};  // of a kStep, a kGroup's number, and a kLookAround's sense and direction
  std::vector<Node> parts = {};
  int least = 0;
  int most = 0;
  bool is_greedy = true;
};

PatternError invalid() { return PatternError("is not a valid regular expression"); }
PatternError extension() { return PatternError("uses flags or other extensions, which are not supported"); }

void add_range(Letters& letters, uint32_t first, uint32_t last) {
  for (uint32_t point = first; point <= last && point < 128; ++point) letters.ascii.set(point);
  if (last >= 128) letters.others.push_back({first, last + 1});
}

// \d, \s, \w and their opposites. False for any other letter.
bool add_class(Letters& letters, char name) {
  if (!holds("dswDSW", {&name, 1})) return false;
  const bool is_opposite = name < 'a';
  const auto has = [kind = name | 0x20](uint32_t point) {
    if (kind == 'd') return point >= '0' && point <= '9';
    return kind == 'w' ? is_word(point) : point == ' ' || (point >= '\t' && point <= '\r');
  };
  for (uint32_t point = 0; point <= 128; ++point) {
    if (has(point) != is_opposite) add_range(letters, point, point < 128 ? point : kBeyondUnicode);
  }
  return true;
}

class Parser {
 public:
  Parser(std::string_view expression, Program& program) : rest_(expression), program_(program) {}

  Node whole() {
    Node result = choice();
    if (!rest_.empty()) throw invalid();
    return result;
  }

 private:
  bool take(std::string_view word) {
    const bool found = rest_.starts_with(word);
    if (found) rest_.remove_prefix(word.size());
    return found;
  }

  uint32_t next_letter() {
    const Character letter = rest_.empty() ? Character() : first_character(rest_);
    if (letter.size == 0) throw invalid();
    rest_.remove_prefix(letter.size);
    return letter.point;
  }

  Node choice() {
    Node result = {Node::kChoice};
    do {
      Node& sequence = result.parts.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') sequence.parts.push_back(repeated(atom()));
    } while (take("|"));
    return result;
  }

  std::optional<int> number() {
    const size_t digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    int value = kEndless;
    const char* first = rest_.data();
    std::from_chars(first, first + digits, value);
    rest_.remove_prefix(digits);
    return digits == 0 ? std::nullopt : std::optional(std::min(value, kEndless));
  }

  // The least and the most. A brace that starts no count is a letter.
  std::optional<std::pair<int, int>> count() {
    if (take("*")) return {{0, kEndless}};
    if (take("+")) return {{1, kEndless}};
    if (take("?")) return {{0, 1}};
    const std::string_view start = rest_;
    if (take("{") && !rest_.starts_with('}')) {
      const int least = number().value_or(0);
      const int most = take(",") ? number().value_or(kEndless) : least;
      if (take("}")) return {{least, most}};
    }
    rest_ = start;
    return std::nullopt;
  }

  Node repeated(Node part) {
    const auto bounds = count();
    if (!bounds) return part;
    if (bounds->first > bounds->second) throw invalid();
    if (take("+")) throw extension();
    Node result = {Node::kRepeat, {}, {}, bounds->first, bounds->second, !take("?")};
    result.parts.push_back(std::move(part));
    return result;
  }

  Node atom() {
    if (take("(")) return group();
    if (count()) throw invalid();
    for (const std::string_view anchor : {"^", "$", "\\A", "\\Z", "\\b", "\\B"}) {
      if (take(anchor)) return {Node::kStep, {Op::kAnchor, anchor == "\\A" ? '^' : anchor.back()}};
    }
    Letters letters;
    bool is_inverted = false;
    if (take(".")) {
      if (!dot_is_any_) add_range(letters, '\n', '\n');
      is_inverted = true;
    } else if (take("[")) {
      is_inverted = take("^");
      do {
        add_member(letters, true);
      } while (!take("]"));
    } else {
      add_member(letters, false);
    }
    for (size_t upper = 'A'; ignores_case_ && upper <= 'Z'; ++upper) {
      if (letters.ascii[upper] || letters.ascii[upper | 0x20U]) letters.ascii.set(upper).set(upper | 0x20U);
    }
    if (is_inverted) letters.ascii.flip();
    letters.has_others_inverted = is_inverted;
    program_.letters.push_back(std::move(letters));
    return {Node::kStep, {Op::kLetter, static_cast<int>(program_.letters.size()) - 1}};
  }

  void add_member(Letters& letters, bool may_be_range) {
    if (rest_.size() > 1 && rest_[0] == '\\' && add_class(letters, rest_[1])) return rest_.remove_prefix(2);
    const uint32_t first = literal();
    const uint32_t last = may_be_range && !rest_.starts_with("-]") && take("-") ? literal() : first;
    if (last < first) throw invalid();
    add_range(letters, first, last);
  }

  uint32_t literal() {
    if (!take("\\")) return next_letter();
    uint32_t point = next_letter();
    if (point >= 128 || !is_word(point) || point == '_') return point;
    if (const size_t at = std::string_view("abtnvfr").find(static_cast<char>(point)); at < 7) return '\a' + at;
    const size_t digits = point == 'x' ? 2 : point == 'u' ? 4 : 0;
    if (digits == 0) throw point <= '9' ? extension() : invalid();
    const char* first = rest_.data();
    const char* end = first + std::min(digits, rest_.size());
    if (rest_.size() < digits || std::from_chars(first, end, point, 16).ptr != end) throw invalid();
    rest_.remove_prefix(digits);
    return point;
  }

  Node group() {
    if (take("?i)")) {
      ignores_case_ = true;
      return {};
    }
    const std::pair flags(ignores_case_, dot_is_any_);
    Node result = group_start();
    if (++depth_ > kDeepest) throw PatternError(cat("is nested over the limit of ", grouped(kDeepest), " levels"));
    result.parts.push_back(choice());
    --depth_;
    if (!take(")")) throw invalid();
    std::tie(ignores_case_, dot_is_any_) = flags;
    return result;
  }

  Node group_start() {
    for (const std::string_view look : {"?=", "?!", "?<=", "?<!"}) {
      if (take(look)) return {Node::kLookAround, {look.back() == '=' ? Op::kLook : Op::kLookNot, 0, look[1] == '<'}};
    }
    ignores_case_ |= rest_.starts_with("?i:");
    dot_is_any_ |= rest_.starts_with("?s:");
    if (take("?:") || take("?i:") || take("?s:")) return {};
    if (take("?P<")) {
      while (!take(">")) {
        if (!is_word(next_letter())) throw invalid();
      }
    } else if (take("?")) {
      throw extension();
    }
    return {Node::kGroup, {Op::kSave, program_.groups++}};
  }

  std::string_view rest_;
  Program& program_;
  bool ignores_case_ = false;
  bool dot_is_any_ = false;
  int depth_ = 0;
};

int64_t most_letters(const Node& node) {
  if (node.kind == Node::kLookAround) return 0;
  int64_t most = node.kind == Node::kStep && node.step.op == Op::kLetter ? 1 : 0;
  for (const Node& part : node.parts) {
    most = node.kind == Node::kChoice ? std::max(most, most_letters(part)) : most + most_letters(part);
  }
  return std::min<int64_t>(node.kind == Node::kRepeat ? most * node.most : most, kEndless);
}

class Writer {
 public:
  Writer(std::vector<Step>& steps, int64_t& size_left) : steps_(steps), size_left_(size_left) {}

  int add(Op op, int first = 0, int second = 0) {
    steps_.push_back({op, first, second, branches_});
    branches_ += op == Op::kBranch ? 1 : 0;
    return here() - 1;
  }

  void write(const Node& node) {
    if (node.parts.empty() && --size_left_ < 0) {
      throw PatternError(
          cat("is over the limit of ", grouped(kLargestProgram), " characters, with all repeats counted"));
    }
    if (node.kind == Node::kStep) {
      add(node.step.op, node.step.first);
    } else if (node.kind == Node::kChoice) {
      write_choice(node);
    } else if (node.kind == Node::kRepeat) {
      write_repeat(node);
    } else if (node.kind == Node::kLookAround) {
      --size_left_;
      const int look = add(node.step.op, 0, node.step.second != 0 ? static_cast<int>(most_letters(node.parts[0])) : -1);
      write(node.parts[0]);
      const int done = add(Op::kDone);
      steps_[look].first = done + 1;
    } else {
      size_left_ -= node.kind == Node::kGroup ? 1 : 0;
      if (node.kind == Node::kGroup) add(Op::kSave, 2 * node.step.first);
      for (const Node& part : node.parts) write(part);
      if (node.kind == Node::kGroup) add(Op::kSave, 2 * node.step.first + 1);
    }
  }

 private:
  int here() const { return static_cast<int>(steps_.size()); }

  void write_choice(const Node& node) {
    std::vector<int> jumps;
    for (size_t part = 0; part + 1 < node.parts.size(); ++part) {
      const int branch = add(Op::kBranch, here() + 1);
      write(node.parts[part]);
      jumps.push_back(add(Op::kJump));
      steps_[branch].second = here();
    }
    write(node.parts.back());
    for (const int jump : jumps) steps_[jump].first = here();
  }

  void write_repeat(const Node& node) {
    constexpr int kLongestName = 512;  // so any more repeats are as good as endless
    --size_left_;
    for (int copy = 0; copy < node.least; ++copy) write(node.parts[0]);
    const bool is_endless = node.most == kEndless || node.most - node.least >= kLongestName;
    std::vector<int> branches;
    for (int copy = 0; copy < (is_endless ? 1 : node.most - node.least); ++copy) {
      branches.push_back(add(Op::kBranch, here() + 1));
      write(node.parts[0]);
    }
    if (is_endless) add(Op::kJump, branches[0]);
    for (const int branch : branches) {
      steps_[branch].second = here();
      if (!node.is_greedy) std::swap(steps_[branch].first, steps_[branch].second);
    }
  }

  std::vector<Step>& steps_;
  int64_t& size_left_;
  int branches_ = 0;
};

std::bitset<256> first_bytes(const Program& program) {
  std::bitset<256> bytes;
  std::vector<bool> is_seen(program.steps.size());
  for (std::vector<int> open = {0}; !open.empty();) {
    const int at = open.back();
    open.pop_back();
    if (is_seen[at]) continue;
    is_seen[at] = true;
    const Step& step = program.steps[at];
    if (step.op == Op::kDone) return bytes.set();
    if (step.op == Op::kBranch) open.push_back(step.second);
    if (step.op != Op::kLetter) open.push_back(step.op == Op::kSave || step.op == Op::kAnchor ? at + 1 : step.first);
    for (size_t byte = 0; byte < 256 && step.op == Op::kLetter; ++byte) {
      if (byte >= 128 || program.letters[step.first].ascii[byte]) bytes.set(byte);
    }
  }
  return bytes;
}

}  // namespace

bool is_word(uint32_t point) {
  const uint32_t lower = point | 0x20U;
  return point >= 128 || point == '_' || (point >= '0' && point <= '9') || (lower >= 'a' && lower <= 'z');
}

bool Letters::contains(uint32_t point) const {
  if (point < 128) return ascii[point];
  return std::ranges::any_of(others, [point](Range range) { return range.contains(point); }) != has_others_inverted;
}

Program compile(std::string_view expression, int64_t& size_left) {
  Program program;
  const Node whole = Parser(expression, program).whole();
  Writer writer(program.steps, size_left);
  writer.write(whole);
  writer.add(Op::kDone);
  program.first_bytes = first_bytes(program);
  return program;
}

}  // namespace lorabake::patterns
