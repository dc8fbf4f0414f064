// A driver or a build of ggml can give wrong numbers with no error, so a sample of a device's work is done again on
// the CPU.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace lorabake {

// A graph's operations, shapes and connections, by which a backend chooses its kernels and plans its memory.
using GraphKind = std::vector<int64_t>;

// Chooses the graphs to check: all of a kind until one has passed, and then one in 64. Any thread may call.
class SpotChecks {
 public:
  bool is_due(const GraphKind& kind);
  void record_pass(const GraphKind& kind);

 private:
  std::mutex mutex_;
  std::map<GraphKind, int64_t> graphs_since_first_pass_;
};

// Sums of squares over some weights that both a device and the CPU have computed.
struct Comparison {
  double difference = 0;  // between the two results
  double change = 0;      // the CPU's
  double weights = 0;     // of the base, as far as f32's rounding of it reaches the result
  double allowance = 0;   // the difference that any other rounding explains

  // Throws, naming the device and what it computed, if the results differ by more than 2⁻⁷ of the change.
  void check(const std::string& device, const std::string& subject) const;
};

}  // namespace lorabake
