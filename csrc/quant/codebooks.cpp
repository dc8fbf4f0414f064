#include "quant/codebooks.h"

#include <ggml.h>

#include <chrono>
#include <future>
#include <system_error>
#include <thread>
#include "quant/codec.h"

namespace lorabake {

void build_codebook(const Type& type, const std::function<void()>& report, bool may_abandon) {
  if (find_codec(type) != nullptr || !type.name.starts_with("IQ")) return;
  std::packaged_task<void()> build([id = static_cast<ggml_type>(type.ggml_id)] { ggml_quantize_init(id); });
  const std::future<void> built = build.get_future();
  std::thread thread;
  try {
    thread = std::thread(std::move(build));
  } catch (const std::system_error&) {
    return;  // the first block to be written builds it
  }
  try {
    while (built.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) report();
  } catch (...) {
    may_abandon ? thread.detach() : thread.join();
    throw;
  }
  thread.join();
}

}  // namespace lorabake
