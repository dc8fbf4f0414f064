// A run, and the report of what it measured. docs/python.md describes the report's fields.
#pragma once

#include <chrono>

#include "c_api/tasks.h"

namespace lorabake::c_api {

// What a report says of the output.
struct Written {
  std::string path;  // empty if there is none
  int64_t bytes = 0;
  std::map<size_t, std::string> files = {};  // the name of each tensor's
};

class Measurement {
 public:
  explicit Measurement(const Plan& plan) : plan_(plan) {}

  void run(const Work& work, const RunOptions& options);
  lorabake_report report(const Written& written) const;

 private:
  Value adapters() const;
  Value tensors(const Written& written) const;

  const Plan& plan_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::vector<size_t> tensors_;  // of the result's
  RunResult result_;
  Warnings warnings_;
};

}  // namespace lorabake::c_api
