// JSON in UTF-8. A repeated key is an error, since readers disagree on which one counts.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "formats/value.h"

namespace lorabake {

enum class JsonDialect : uint8_t {
  kStrict,
  kPython,  // also NaN and Infinity, which Python's json module writes, and a key that is repeated with the same value
  kFileNames,  // strict, but a lone \udc80 to \udcff is the byte 0x80 to 0xFF, as in Python's file names
};

// A `Value` takes up to twenty times the memory of its text, so a large document is read part by part. Each call reads
// the value that comes next, and a copy of the reader goes on from the same place.
class JsonReader {
 public:
  // Reads the value of this key by itself and returns true, or else leaves it.
  using Taker = std::function<bool(const std::string& key)>;

  // Refers to the document.
  JsonReader(std::string_view document, std::string label, JsonDialect dialect = JsonDialect::kStrict);

  // If it is an object, the members that were taken are null in the result.
  Value read(const Taker& take_member = nullptr);
  // If it is an array, calls `read_item` for each item. If not, reads nothing and returns false.
  bool read_items(const std::function<void()>& read_item);
  void skip();
  // Throws unless the document ends here.
  void finish();
  // The number of bytes read so far.
  size_t position() const { return at_; }

 private:
  [[noreturn]] void fail(std::string_view why) const;
  char peek();
  char next();
  bool take(std::string_view word);
  void expect(char letter);

  template <class ReadItem>
  void sequence(char closer, ReadItem read_item);
  std::string key();
  Value value(int64_t& count, const Taker& take_member = nullptr);
  Value::Object object(int64_t& count, const Taker& take_member);
  std::string string();
  uint32_t code_unit();
  uint32_t code_point(uint32_t first);
  void digits();
  Value number();

  std::string_view document_;
  std::string label_;
  JsonDialect dialect_;
  size_t at_ = 0;
  int depth_ = 0;
  int64_t fractions_ = 0;
};

// A small document, whole.
Value parse_json(std::string_view document, std::string label, JsonDialect dialect = JsonDialect::kStrict);

// The value that a header's string spells, as Python's `json.dumps` or `str` wrote it. Anything else is returned as it
// is.
Value value_in(const Value& entry);
// The object that a header's entry is or spells; otherwise null.
Value object_in(const Value& entry);

}  // namespace lorabake
