#include "base/pattern.h"

#include <map>
#include <mutex>
#include <utility>

#include "base/text.h"

namespace lorabake {
namespace {

using patterns::Op;
using patterns::Step;

constexpr int64_t kAnywhere = -1;

bool continues_letter(char byte) { return (byte & 0xC0U) == 0x80; }

// Backtracks on a stack of its own, and remembers which branches it has tried at which positions.
class Matcher {
 public:
  Matcher(const patterns::Program& program, std::string_view text, PatternBudget* budget)
      : program_(program), text_(text), size_(std::ssize(text)), row_words_(size_ / 64 + 1), budget_(budget) {}

  // `end` is where the match must end, or kAnywhere.
  bool try_at(int64_t start, int64_t end) {
    if (start < size_ && !program_.first_bytes[static_cast<uint8_t>(text_[start])]) return false;
    if (bounds_.empty()) {
      spend(program_.steps.back().branches * row_words_ / 8 + program_.groups);
      bounds_.assign(2 * static_cast<size_t>(program_.groups), -1);
    }
    const int64_t reached = run(0, start, end);
    if (reached < 0) return false;
    bounds_[0] = start;
    bounds_[1] = reached;
    return true;
  }

  Match result() { return {text_, std::move(bounds_)}; }

 private:
  // A branch to go on with; or, for the step -1 - n, bound n to put back.
  struct Pending {
    int step;
    int64_t position;
  };

  void spend(int64_t steps) {
    if (budget_ != nullptr) budget_->spend(steps);
  }

  // Where the match ends, or -1.
  int64_t run(int first_step, int64_t start, int64_t end) {
    const size_t floor = pending_.size();
    for (Pending next = {first_step, start};; pending_.pop_back()) {
      if (next.step < 0) {
        bounds_[-1 - next.step] = next.position;
      } else if (const int64_t reached = follow(next.step, next.position, end); reached >= 0) {
        pending_.resize(floor);
        return reached;
      }
      if (pending_.size() == floor) return -1;
      next = pending_.back();
    }
  }

  int64_t follow(int index, int64_t at, int64_t end) {
    while (true) {
      spend(1);
      const Step& step = program_.steps[index++];
      switch (step.op) {
        case Op::kLetter:
          if (!take(program_.letters[step.first], at)) return -1;
          break;
        case Op::kBranch:
          if (was_tried(step, at)) return -1;
          pending_.push_back({step.second, at});
          [[fallthrough]];
        case Op::kJump:
          index = step.first;
          break;
        case Op::kSave:
          pending_.push_back({-1 - step.first, std::exchange(bounds_[step.first], at)});
          break;
        case Op::kAnchor:
          if (!is_at(step.first, at)) return -1;
          break;
        case Op::kLook:
        case Op::kLookNot:
          if (sees(step, index, at) != (step.op == Op::kLook)) return -1;
          index = step.first;
          break;
        case Op::kDone:
          return end == kAnywhere || end == at ? at : -1;
      }
    }
  }

  bool take(const patterns::Letters& letters, int64_t& at) {
    if (at == size_) return false;
    const auto byte = static_cast<uint8_t>(text_[at]);
    Character letter = byte < 128 ? Character{byte, 1} : first_character(text_.substr(at));
    if (letter.size == 0) letter = {byte, 1};
    if (byte >= 128) spend(std::ssize(letters.others));
    at += static_cast<int64_t>(letter.size);
    return letters.contains(letter.point);
  }

  bool was_tried(const Step& branch, int64_t at) {
    if (tried_.empty()) tried_.resize(program_.steps.back().branches * row_words_);
    uint64_t& word = tried_[branch.branches * row_words_ + at / 64];
    const uint64_t bit = uint64_t{1} << (at % 64);
    return (std::exchange(word, word | bit) & bit) != 0;
  }

  bool is_at(int anchor, int64_t at) const {
    if (anchor == '^') return at == 0;
    if (anchor == 'Z') return at == size_;
    if (anchor == '$') return at == size_ || text_.substr(at) == "\n";
    const auto is_in_word = [&](int64_t place) {
      return place >= 0 && place < size_ && patterns::is_word(static_cast<uint8_t>(text_[place]));
    };
    return (is_in_word(at - 1) != is_in_word(at)) == (anchor == 'b');
  }

  bool sees(const Step& look, int first_step, int64_t at) {
    if (!tried_.empty()) {  // what was tried inside it may have matched, or been for another end
      const Range words = Range{look.branches, program_.steps[look.first].branches}.scaled(row_words_);
      spend(words.size() / 8);
      std::fill(tried_.begin() + words.begin, tried_.begin() + words.end, 0);
    }
    if (look.second < 0) return run(first_step, at, kAnywhere) >= 0;
    for (int64_t start = at, letters = 0; start >= 0 && letters <= look.second; --start) {
      if (start < size_ && continues_letter(text_[start])) continue;
      if (run(first_step, start, at) >= 0) return true;
      ++letters;
    }
    return false;
  }

  const patterns::Program& program_;
  std::string_view text_;
  int64_t size_;
  int64_t row_words_;
  PatternBudget* budget_;
  std::vector<uint64_t> tried_;  // a row of positions for each branch
  std::vector<Pending> pending_;
  std::vector<int64_t> bounds_;
};

}  // namespace

void PatternBudget::spend(int64_t count) {
  steps -= count;
  if (steps < 0) throw PatternError("takes too long to match, with the others and for all names");
}

std::string_view Match::operator[](size_t group) const {
  const Range range = {bounds.at(2 * group), bounds.at(2 * group + 1)};
  return range.begin < 0 || range.empty() ? std::string_view() : text.substr(range.begin, range.size());
}

std::string Match::expand(std::string_view replacement) const {
  std::string result;
  for (size_t at = 0; at < replacement.size(); ++at) {
    result += replacement[at] == '\\' ? (*this)[replacement[++at] - '0'] : replacement.substr(at, 1);
  }
  return result;
}

Pattern::Pattern(std::string_view expression, PatternBudget* budget) : budget_(budget) {
  PatternBudget own;
  program_ = std::make_shared<patterns::Program>(patterns::compile(expression, (budget ? *budget : own).size));
}

Match Pattern::match(std::string_view text) const {
  Matcher matcher(*program_, text, budget_);
  return matcher.try_at(0, kAnywhere) ? matcher.result() : Match();
}

Match Pattern::fullmatch(std::string_view text) const {
  Matcher matcher(*program_, text, budget_);
  return matcher.try_at(0, std::ssize(text)) ? matcher.result() : Match();
}

Match Pattern::search(std::string_view text, size_t from) const {
  Matcher matcher(*program_, text, budget_);
  for (size_t start = from; start <= text.size(); ++start) {
    if (start < text.size() && continues_letter(text[start])) continue;
    if (matcher.try_at(static_cast<int64_t>(start), kAnywhere)) return matcher.result();
  }
  return {};
}

std::vector<Match> Pattern::find_all(std::string_view text) const {
  std::vector<Match> matches;
  for (size_t from = 0; const Match found = search(text, from);) {
    from = std::max(found.bounds[1], found.bounds[0] + 1);
    if (!found[0].empty()) matches.push_back(found);
  }
  return matches;
}

std::string Pattern::replace_all(std::string_view text, std::string_view replacement) const {
  std::string result;
  size_t done = 0;
  for (const Match& found : find_all(text)) {
    result.append(found.before().substr(done)).append(found.expand(replacement));
    done = found.bounds[1];
  }
  return result.append(text.substr(done));
}

const Pattern& pattern(std::string_view expression) {
  static std::mutex mutex;
  static std::map<std::string, Pattern, std::less<>> compiled;
  const std::scoped_lock lock(mutex);
  const auto found = compiled.find(expression);
  return (found != compiled.end() ? found : compiled.emplace(expression, Pattern(expression)).first)->second;
}

}  // namespace lorabake
