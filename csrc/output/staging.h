// Safe writing: an output appears under its name whole and flushed, or not at all, and never in place of an input.
//
// It is built in a hidden folder beside its target. The hash is that of the output's name, so two runs that have the
// same output meet at one lock, whichever front end they come from.
//
//   .lorabake-HASH.partial/lock      whoever holds it owns the folder
//                         /new/      the output
//                         /old/      what the output replaces, and
//                         /journal   how to put that back: see swap.h
//                         /finished  marks a whole output that could not be moved into place; it is never cleared
#pragma once

#include "output/destination.h"

namespace lorabake::output {

// Throws what `StagedOutput` would, unless that is about a living run. Only looks: the leftovers of dead runs stay,
// and the answer is the one that would follow their clearing.
void check_output(const Output& output);

class StagedOutput {
 public:
  // Clears the leftovers of dead runs beside the output, putting back what they were replacing; checks the place and
  // the free space; and takes the output's lock.
  explicit StagedOutput(Output output);
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  // Undoes a commit that failed, and removes the staging folder. What cannot be done is left to the next run.
  ~StagedOutput() { clean_up(); }

  // Where the caller writes `Output::names`, and flushes and closes each.
  const Path& root() const { return root_; }
  // Checks the place again, and moves the files there. If it throws, the earlier output stands. If a rename is
  // refused, or the place has been taken, the files stay in `root`, and the error says so.
  void commit();

 private:
  void claim();
  void move_into_place();
  // Marks the output as finished, and returns the error that says where it is.
  Error keep_finished(std::string_view error_code, const std::string& problem, const char* first_step);
  void clean_up() noexcept;

  Output output_;
  Path staging_;
  Path root_;
  FileLock lock_;
};

}  // namespace lorabake::output
