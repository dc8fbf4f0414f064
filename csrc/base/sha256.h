// SHA-256, as FIPS 180-4 defines it. The record of a merge names adapters by it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace lorabake {

class Sha256 {
 public:
  Sha256();
  void add(std::string_view bytes);
  // In lower-case hexadecimal digits. Nothing may be added afterwards.
  std::string finish();

 private:
  void compress(const char* block);

  std::array<uint32_t, 8> state_{};
  std::string unfinished_;
  uint64_t size_ = 0;
};

}  // namespace lorabake
