// Usage: seeded TARGET COUNT. A fuzz target on the same inputs every time, with no need of libFuzzer.

#include <cstdio>
#include <cstdlib>

#include "fuzzing.h"

int main(int count, char** arguments) {
  fuzz::require(count == 3, "the arguments are a target and a count");
  const fuzz::Target& target = fuzz::target_named(arguments[1]);
  size_t counts[3] = {};  // by depth
  for (int seed = 0; seed < std::atoi(arguments[2]); ++seed) {
    fuzz::Random random(seed);
    std::string input = target.seed(random);
    for (int round = 0; round < seed % 4; ++round) target.mutate(input, random);
    if (seed % 8 == 4) fuzz::mutate_bytes(input, random);
    ++counts[static_cast<size_t>(target.run(input))];
  }
  std::printf("refused %zu, read %zu, merged %zu\n", counts[0], counts[1], counts[2]);
  return 0;
}
