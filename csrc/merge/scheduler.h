// Shares jobs' bands out among threads.
//
// A thread takes the next band of the oldest job, and prepares the next job only when there is none to take. So the
// output is written nearly in order, no thread waits while another prepares, and at most one job for each thread is
// in memory.
#pragma once

#include <functional>
#include <memory>

#include "merge/job.h"

namespace lorabake {

struct Schedule {
  size_t job_count = 0;
  int threads = 0;  // 0: all cores
  std::function<std::unique_ptr<Job>(size_t job)> prepare;
  std::function<void(size_t job, const Job& done)> finish;
  // The latest job and the bytes done. Called on the caller's thread: first, last, and ten times a second between.
  std::function<void(size_t job, int64_t bytes)> report;
  // Waits for the disk on a thread of its own, if set. Returns whether it found anything to do.
  std::function<bool()> background;
};

// Runs all the jobs. The first exception, from any thread, stops all of them at their next cancellation point, and is
// thrown here.
void run_schedule(const Schedule& schedule);

}  // namespace lorabake
