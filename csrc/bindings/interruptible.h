#pragma once

#include "base/cancellation.h"
#include "bindings/bindings.h"

namespace lorabake::bindings {

// Runs Python's signal handlers, and throws what they raise. The caller holds the GIL.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// A call guard for long work on the caller's thread: other threads run meanwhile, and Ctrl-C stops it.
class Interruptible {
  CancellationScope scope_{throttle([] {
    const py::gil_scoped_acquire gil;
    check_signals();
  })};
  py::gil_scoped_release unlocked_;
};

}  // namespace lorabake::bindings
