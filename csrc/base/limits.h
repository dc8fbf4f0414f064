// Limits on untrusted files, so that none can take much time or memory before it is refused.
// Each limit is well above real files. docs/limits.md states them for users.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace lorabake {

struct Limit {
  int64_t most;
  std::string_view unit;
  std::string_view error_code;

  template <class... Parts>
  void check(int64_t count, const Parts&... subject) const {
    if (count > most) throw Error(error_code, subject..., " is over the limit of ", most, " ", unit);
  }
};

namespace limit {

// Any file of tensors. A LoRA on each of 512 experts in 48 layers has 147,456.
inline constexpr Limit kTensors = {200'000, "tensors", code::kInvalidFile};
inline constexpr Limit kName = {512, "bytes", code::kInvalidFile};
inline constexpr Limit kDimensions = {16, "dimensions", code::kInvalidFile};
inline constexpr Limit kMetadataEntries = {100'000, "metadata entries", code::kInvalidFile};
inline constexpr Limit kSafetensorsHeader = {32 << 20, "bytes", code::kInvalidFile};

// A vocabulary of 262,144 tokens makes a header of 16 MB. The other two count what is read into memory at one time.
inline constexpr Limit kGgufHeader = {64 << 20, "bytes", code::kInvalidFile};
inline constexpr Limit kGgufValues = {1'000'000, "values", code::kInvalidFile};
inline constexpr Limit kGgufText = {16 << 20, "bytes of text", code::kInvalidFile};
inline constexpr Limit kGgufNesting = {8, "nested arrays", code::kInvalidFile};

inline constexpr Limit kJsonValues = {500'000, "values in one place", code::kInvalidFile};
inline constexpr Limit kJsonFractions = {100'000, "numbers that are no integers", code::kInvalidFile};
inline constexpr Limit kJsonNesting = {64, "nested lists and objects", code::kInvalidFile};

// The first two are for files alone. A layout that is built for a model is as large as its model needs.
inline constexpr Limit kLayoutFile = {32 << 20, "bytes", code::kInvalidConfig};
inline constexpr Limit kLayoutFileEntries = {750'000, "targets, names and placements", code::kInvalidConfig};
inline constexpr Limit kComponents = {64, "components", code::kInvalidConfig};
inline constexpr Limit kPrefixes = {4096, "prefixes", code::kInvalidConfig};
inline constexpr Limit kPlacements = {16'384, "placements", code::kInvalidConfig};
inline constexpr Limit kOrderIndices = {4'000'000, "indices in orders", code::kInvalidConfig};
inline constexpr Limit kLayoutString = {2048, "bytes", code::kInvalidConfig};
inline constexpr Limit kPooledIndices = {3 * kOrderIndices.most, "indices in orders of rows", code::kUnsupported};
// A small file can claim any number of these, and each costs a target or an index.
inline constexpr int64_t kExperts = 16'384;
inline constexpr int64_t kReorderedRows = 1 << 17;

inline constexpr int64_t kImatrixEntries = 50'000;  // of the old format
inline constexpr int64_t kShards = 4096;
inline constexpr int64_t kIndexBytes = 48 << 20;
inline constexpr int64_t kIndexValues = 400'000;

// A model's config.json, or a layer's settings in a tensor.
inline constexpr Limit kConfigFile = {16 << 20, "bytes", code::kInvalidConfig};
// An adapter's config has room for two patterns on each module of a large mixture of experts.
inline constexpr int64_t kAdapterConfigValues = 250'000;
inline constexpr int64_t kConfigText = 4096;
inline constexpr int64_t kConfigNames = 1000;  // each is compared with every module
inline constexpr int64_t kPatterns = 50'000;
inline constexpr int64_t kPatternLength = 2000;
inline constexpr int64_t kPatternsLength = 2'000'000;
inline constexpr int64_t kKeyLevels = 32;  // every ending of a key is looked up
inline constexpr int64_t kTokenTables = 16;
// The entries of an adapter's header that are searched for an alpha.
inline constexpr Limit kHeaderConfig = {2 << 20, "bytes", code::kInvalidConfig};

// One module of an adapter. The first three bound the arithmetic for each value that it stores.
inline constexpr Limit kRank = {16'384, "for a rank", code::kUnsupported};
inline constexpr Limit kRotation = {8192, "rows in a block", code::kUnsupported};
inline constexpr Limit kSeriesTerms = {64, "terms", code::kUnsupported};
inline constexpr Limit kTrainableTokens = {100'000, "tokens", code::kUnsupported};
inline constexpr Limit kReplacements = {8, "replacements", code::kUnsupported};

// Thin factors can stand for a matrix of any size. Flux Fill widens its first layer six times.
inline constexpr int64_t kMostGrowth = 16;
inline constexpr int64_t kFreeGrowthWeights = 1 << 16;
// Multiplied out, a module's factors may take as many values as its weight has, and these besides.
inline constexpr int64_t kFreeExpansion = 1 << 24;
inline constexpr int64_t kExpansionPerStoredValue = 128;
inline constexpr int64_t kMostEarnedExpansion = 1 << 28;

}  // namespace limit
}  // namespace lorabake
