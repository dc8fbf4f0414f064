#include "base/sha256.h"

#include <bit>
#include <cmath>

namespace lorabake {
namespace {

constexpr size_t kBlock = 64;

// The first 32 bits of the fractional parts of a root of each of the first primes.
template <size_t Count>
std::array<uint32_t, Count> roots_of_primes(double exponent) {
  std::array<uint32_t, Count> words{};
  for (uint32_t number = 2, count = 0; count < Count; ++number) {
    uint32_t divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor == number) words[count++] = static_cast<uint32_t>(std::fmod(std::pow(number, exponent), 1) * 0x1p32);
  }
  return words;
}

}  // namespace

Sha256::Sha256() : state_(roots_of_primes<8>(0.5)) {}

void Sha256::add(std::string_view bytes) {
  size_ += bytes.size();
  unfinished_ += bytes;
  size_t done = 0;
  for (; done + kBlock <= unfinished_.size(); done += kBlock) compress(&unfinished_[done]);
  unfinished_.erase(0, done);
}

std::string Sha256::finish() {
  std::string padding = "\x80" + std::string((2 * kBlock - 9 - size_ % kBlock) % kBlock, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) padding += static_cast<char>(8 * size_ >> shift);
  add(padding);
  std::string digits;
  for (const uint32_t word : state_) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 15U];
  }
  return digits;
}

void Sha256::compress(const char* block) {
  using std::rotr;
  static const std::array<uint32_t, 64> constants = roots_of_primes<64>(1.0 / 3);
  std::array<uint32_t, 64> w{};
  for (size_t i = 0; i < kBlock; ++i) w[i / 4] = w[i / 4] << 8U | static_cast<uint8_t>(block[i]);
  for (size_t t = 16; t < 64; ++t) {
    const uint32_t x = w[t - 15];
    const uint32_t y = w[t - 2];
    w[t] = w[t - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3U) + w[t - 7] + (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10U);
  }
  std::array<uint32_t, 8> working = state_;
  for (size_t t = 0; t < 64; ++t) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + constants[t] + w[t];
    const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state_.size(); ++i) state_[i] += working[i];
}

}  // namespace lorabake
