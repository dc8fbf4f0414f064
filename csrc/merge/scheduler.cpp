#include "merge/scheduler.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/cancellation.h"
#include "device/own_thread.h"

namespace lorabake {
namespace {

constexpr int kMaxThreads = 512;
constexpr auto kReportInterval = std::chrono::milliseconds(100);
constexpr auto kBackgroundInterval = std::chrono::milliseconds(4);

class Scheduler {
 public:
  explicit Scheduler(const Schedule& schedule) : schedule_(schedule) {}

  void run() {
    schedule_.report(0, 0);
    const int wanted =
        schedule_.threads > 0 ? schedule_.threads : static_cast<int>(std::thread::hardware_concurrency());
    std::vector<std::thread> threads;
    guarded([&] {
      start_all(threads, std::min(wanted, kMaxThreads));
      report_until_finished();
    });
    for (std::thread& thread : threads) thread.join();
    if (failure_) std::rethrow_exception(failure_);
    schedule_.report(schedule_.job_count - 1, bytes_done_);
  }

 private:
  struct OpenJob {
    size_t index = 0;
    std::unique_ptr<Job> job;
    int64_t bands_taken = 0;
    int64_t bands_done = 0;
  };

  using Lock = std::unique_lock<std::mutex>;

  bool is_finished() const { return failure_ || jobs_finished_ == schedule_.job_count; }

  template <class Body>
  void guarded(Body body) {
    try {
      body();
    } catch (...) {
      const Lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      has_failed_ = true;
      notify_finished();
    }
  }

  // glibc allocates a thread's own variables at their first use, and ends the process if it cannot. So some memory is
  // kept back from the threads' stacks, and no thread works until all have their variables.
  void start_all(std::vector<std::thread>& threads, int workers) {
    const Lock lock(mutex_);
    kept_back_.reserve((int64_t{64} + workers) << 14);
    const bool has_started = start(threads, &Scheduler::work);
    if (has_started && schedule_.background) start(threads, &Scheduler::work_in_background);
    for (int i = 1; i < workers && has_started; ++i) {
      if (!start(threads, &Scheduler::work)) break;
    }
    kept_back_ = std::vector<char>();
    if (!has_started) throw Error(code::kOutOfMemory, "the system would not start a thread");
  }

  // Under a limit on processes or memory, the threads that could start do all the work.
  bool start(std::vector<std::thread>& threads, void (Scheduler::*body)()) {
    try {
      threads.emplace_back([this, body] {
        wait_for_the_others();
        guarded([this, body] { (this->*body)(); });
      });
    } catch (const std::exception&) {
      return false;
    }
    ++starting_;
    return true;
  }

  void wait_for_the_others() {
    Lock lock(mutex_);
    mark_own_thread();
    static_cast<void>(std::current_exception());  // which uses the C++ library's variables
    if (--starting_ == 0) ready_.notify_all();
    ready_.wait(lock, [this] { return starting_ == 0; });
  }

  void notify_finished() {
    finished_.notify_all();
    ready_.notify_all();
  }

  void work() {
    const CancellationScope scope([this] {
      if (has_failed_) throw std::exception();  // only the first failure is reported
    });
    Workspace workspace;
    Lock lock(mutex_);
    while (!is_finished()) {
      if (!open_.empty()) {
        run_band(lock, workspace);
      } else if (jobs_started_ < schedule_.job_count) {
        prepare_job(lock);
      } else {
        ready_.wait(lock);
      }
    }
  }

  void prepare_job(Lock& lock) {
    const auto open = std::make_shared<OpenJob>();
    open->index = jobs_started_++;
    lock.unlock();
    open->job = schedule_.prepare(open->index);
    lock.lock();
    if (open->job->band_count() == 0) {
      finish_job(lock, *open);
      return;
    }
    open_.push_back(open);
    ready_.notify_all();
  }

  void run_band(Lock& lock, Workspace& workspace) {
    const std::shared_ptr<OpenJob> open = open_.front();
    const int64_t band = open->bands_taken++;
    if (open->bands_taken == open->job->band_count()) open_.pop_front();
    lock.unlock();
    const int64_t bytes = open->job->run_band(band, workspace);
    lock.lock();
    bytes_done_ += bytes;
    if (++open->bands_done == open->job->band_count()) finish_job(lock, *open);
  }

  void finish_job(Lock& lock, OpenJob& open) {
    lock.unlock();
    schedule_.finish(open.index, *open.job);
    open.job.reset();
    lock.lock();
    if (++jobs_finished_ == schedule_.job_count) notify_finished();
  }

  void work_in_background() {
    for (bool is_done = false; !is_done;) {
      const auto pause = schedule_.background() ? kBackgroundInterval.zero() : kBackgroundInterval;
      Lock lock(mutex_);
      is_done = finished_.wait_for(lock, pause, [this] { return is_finished(); });
    }
  }

  void report_until_finished() {
    Lock lock(mutex_);
    while (!finished_.wait_for(lock, kReportInterval, [this] { return is_finished(); })) {
      const size_t latest = std::max<size_t>(jobs_started_, 1) - 1;
      const int64_t bytes = bytes_done_;
      lock.unlock();
      schedule_.report(latest, bytes);
      lock.lock();
    }
  }

  const Schedule& schedule_;
  std::mutex mutex_;
  std::condition_variable ready_;  // all threads have started, or there are bands to take
  std::condition_variable finished_;
  std::deque<std::shared_ptr<OpenJob>> open_;  // those with bands left to take
  std::vector<char> kept_back_;
  int starting_ = 0;  // threads
  size_t jobs_started_ = 0;
  size_t jobs_finished_ = 0;
  int64_t bytes_done_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> has_failed_ = false;  // the same, for threads that do not hold the lock
};

}  // namespace

void run_schedule(const Schedule& schedule) {
  if (schedule.job_count > 0) Scheduler(schedule).run();
}

}  // namespace lorabake
