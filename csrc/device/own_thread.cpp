#include "device/own_thread.h"

#include <exception>
#include <system_error>
#include <thread>

namespace lorabake {
namespace {

thread_local bool is_marked = false;

}  // namespace

void mark_own_thread() { is_marked = true; }

bool is_own_thread() { return is_marked; }

void call_on_own_thread(const std::function<void()>& work) {
  std::exception_ptr failure;
  std::thread thread;
  try {
    thread = std::thread([&] {
      mark_own_thread();
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
    });
  } catch (const std::system_error&) {
    work();
    return;
  }
  thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lorabake
