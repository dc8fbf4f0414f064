// Where the command's words go. Results go to stdout, as text, one JSON document or JSON lines; the rest to stderr.
#pragma once

#include <chrono>
#include <optional>

#include "command/failure.h"
#include "command/flags.h"

namespace lorabake::command {

class Console {
 public:
  // Decided before parsing, since a program that asks for JSON wants its usage errors in JSON too.
  explicit Console(const Arguments& arguments);

  // False if a program has stopped reading the events, which cancels the run.
  bool progress(const char* tensor, uint64_t done, uint64_t total);
  void result(const lorabake_report* report, const Flags& flags) const;
  void error(const Failure& failure) const;

 private:
  bool wants_events_;
  bool wants_json_;
  std::optional<std::chrono::steady_clock::time_point> last_event_;
  uint64_t last_done_ = 0;
};

}  // namespace lorabake::command
