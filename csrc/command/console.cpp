#include "command/console.h"

#include <algorithm>
#include <cmath>
#include <iostream>

namespace lorabake::command {
namespace {

// The library's own escaping: one line of UTF-8 without control codes.
std::string printable(const std::string& words) {
  lorabake_fail(LORABAKE_OK, words.c_str());
  return lorabake_last_error();
}

// Of printable text.
std::string as_json(const std::string& words) {
  std::string json = "\"";
  for (const char letter : words) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter;
  }
  return json + '"';
}

}  // namespace

Console::Console(const Arguments& arguments)
    : wants_events_(std::ranges::count(arguments, "--events") != 0),
      wants_json_(std::ranges::count(arguments, "--json") != 0) {}

bool Console::progress(const char* tensor, uint64_t done, uint64_t total) {
  const auto now = std::chrono::steady_clock::now();
  const bool is_due =
      !last_event_ || now - *last_event_ >= std::chrono::milliseconds(100) || (done == total && last_done_ != total);
  if (!wants_events_ || !is_due) return true;
  last_event_ = now;
  last_done_ = done;
  std::cout << R"({"event": "progress", "stage": "merging", "tensor": )" << as_json(tensor) << R"(, "done": )" << done
            << R"(, "total": )" << total << "}\n"
            << std::flush;
  return std::cout.good();
}

void Console::result(const lorabake_report* report, const Flags& flags) const {
  for (size_t index = 0; const char* warning = lorabake_report_warning(report, index); ++index) {
    if (wants_events_) {
      std::cout << R"({"event": "warning", "message": )" << as_json(with_flags(warning)) << "}\n";
    } else {
      std::cerr << "warning: " << with_flags(warning) << '\n';
    }
  }
  if (wants_events_ || wants_json_) {
    const std::string json = with_flags(lorabake_report_json(report));
    std::cout << (wants_events_ ? R"({"event": "report", "report": )" + json + "}" : json) << '\n';
    return;
  }
  if (flags.is_quiet) return;
  double kept = 0;
  const char* verdict = nullptr;
  for (size_t index = 0; const char* name = lorabake_report_adapter(report, index, &kept, &verdict); ++index) {
    std::cout << name << ": "
              << (std::isnan(kept) ? "no change" : std::to_string(std::lround(100 * kept)) + "% kept, " + verdict)
              << '\n';
  }
  std::cout << "Wrote " << printable(flags.output) << '\n';
}

void Console::error(const Failure& failure) const {
  const std::string message = printable(with_flags(failure.what()));
  const std::string details =
      R"("code": )" + as_json(lorabake_status_name(failure.status)) + R"(, "message": )" + as_json(message);
  std::cerr << "error: " << message << '\n';
  if (wants_events_) std::cout << R"({"event": "error", )" << details << "}\n";
  if (wants_json_ && !wants_events_) std::cout << R"({"error": {)" << details << "}}\n";
}

}  // namespace lorabake::command
