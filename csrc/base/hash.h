// A quick hash that keys the random draws of rounding by content. It is not for security.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace lorabake {

class Hash {
 public:
  void add(uint64_t word) { state_ = mix(state_, word); }

  void add(const void* data, size_t size) {
    // Four chains side by side hide the multiplier's latency.
    std::array<uint64_t, 4> chains = {1, 2, 3, 4};
    std::array<uint64_t, 4> words{};
    const auto* bytes = static_cast<const uint8_t*>(data);
    size_t done = 0;
    for (; done + sizeof(words) <= size; done += sizeof(words)) {
      std::memcpy(words.data(), bytes + done, sizeof(words));
      for (size_t i = 0; i < chains.size(); ++i) chains[i] = mix(chains[i], words[i]);
    }
    for (const uint64_t chain : chains) add(chain);
    for (; done < size; ++done) add(bytes[done]);
  }

  void add_float(float value) { add(&value, sizeof(value)); }

  uint64_t value() const { return mix(state_, 0); }

 private:
  static uint64_t mix(uint64_t state, uint64_t word) {
    const uint64_t product = (state ^ word) * 0x9E3779B97F4A7C15U;
    return product ^ (product >> 29U);
  }

  uint64_t state_ = 1;
};

}  // namespace lorabake
