#pragma once

#include <lorabake.h>

#include <stdexcept>
#include <string>

namespace lorabake::command {

struct Failure : std::runtime_error {
  Failure(lorabake_status code, const std::string& message) : std::runtime_error(message), status(code) {}

  lorabake_status status;
};

inline Failure bad_usage(const std::string& problem) { return {LORABAKE_INVALID_ARGUMENT, problem}; }

inline void check(lorabake_status status) {
  if (status != LORABAKE_OK) throw Failure(status, lorabake_last_error());
}

}  // namespace lorabake::command
