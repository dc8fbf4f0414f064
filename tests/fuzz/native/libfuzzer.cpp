// Usage: fuzz --target=NAME [libFuzzer's flags]. It needs no corpus, since the mutator makes seeds.

#include <cstdio>
#include <cstdlib>

#include "fuzzing.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace {

const fuzz::Target* target = nullptr;
size_t counts[3] = {};  // by depth

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  constexpr std::string_view kFlag = "--target=";
  const std::string_view first = *count > 1 ? (*arguments)[1] : "";
  target = &fuzz::target_named(first.starts_with(kFlag) ? first.substr(kFlag.size()) : "");
  std::atexit([] { std::printf("refused %zu, read %zu, merged %zu\n", counts[0], counts[1], counts[2]); });
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  fuzz::Random random(seed);
  const unsigned draw = random() % 64;
  if (draw >= 32) return LLVMFuzzerMutate(data, size, capacity);
  std::string input = draw < 2 ? target->seed(random) : std::string(data, data + size);
  if (draw != 0) target->mutate(input, random);
  return input.copy(reinterpret_cast<char*>(data), capacity);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ++counts[static_cast<size_t>(target->run({data, data + size}))];
  return 0;
}
