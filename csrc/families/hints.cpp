#include "families/hints.h"

#include "adapter/keys.h"
#include "base/pattern.h"
#include "layout/placement.h"

namespace lorabake::families {
namespace {

std::map<std::string, int64_t> rows_by_ending(const Shapes& shapes) {
  const Pattern& up_factor =
      pattern(R"((.+?)\.(?:(?:lora_B|lora_up|lora\.up)(?:\.\w+)?(?:\.weight)?|weight\.lora_b|(lora_b)))");
  std::map<std::string, int64_t> rows;
  for (const auto& [key, shape] : shapes) {
    const Match match = shape.size() == 2 ? up_factor.fullmatch(key) : Match();
    if (!match) continue;
    const int64_t size = shape[match[2].empty() ? 0 : 1];  // MLX's is transposed
    for (std::string_view ending = match[1];; ending.remove_prefix(ending.find('.') + 1)) {
      int64_t& known = rows.try_emplace(std::string(ending), size).first->second;
      if (known != size) known = 0;
      if (!holds(ending, ".")) break;
    }
  }
  return rows;
}

// Multiplies a size that may not be known yet. No real one is near the cap.
void multiply(int64_t& size, int64_t factor) {
  size = size == 0 ? factor
                   : static_cast<int64_t>(std::min(static_cast<double>(size) * static_cast<double>(factor), 0x1p48));
}

}  // namespace

Hints::Hints(const Shapes& shapes, bool are_mapped) : shapes_(shapes), are_mapped_(are_mapped) {
  std::string kind;
  for (const auto& [key, shape] : shapes) {
    kind.clear();
    for (const char letter : key) {
      const bool is_digit = letter >= '0' && letter <= '9';
      if (!is_digit || !kind.ends_with('0')) kind += is_digit ? '0' : letter;
    }
    kinds_.insert(kind);
  }
}

const Hints& Hints::none() {
  static const Shapes no_shapes;
  static const Hints hints(no_shapes);
  return hints;
}

bool Hints::may_reach(std::string_view expression) const {
  const Pattern& wanted = pattern(expression);
  return are_mapped_ || kinds_.empty() ||
         std::ranges::any_of(kinds_, [&](const std::string& kind) { return bool(wanted.search(kind)); });
}

int64_t Hints::rows(const std::string& module) const {
  if (shapes_.empty()) return 0;
  if (!rows_) rows_ = rows_by_ending(shapes_);
  const auto found = rows_->find(module);
  return found == rows_->end() ? 0 : found->second;
}

ByName<ModuleSize> module_sizes(const Shapes& shapes) {
  ByName<ModuleSize> sizes;
  for (const auto& [key, shape] : shapes) {
    auto [module, suffix] = parse_key(key);
    ModuleSize& size = sizes.add(std::move(module));
    const ModuleShape factor(shape, false);
    // A module's rows are the product of some factors' first axes, and its columns that of some factors' other axes.
    const bool gives_both = is_among(suffix, {"lokr_w1", "lokr_w2", "diff"});
    if (gives_both || is_among(suffix, {"lora_up.weight", "hada_w1_a", "lokr_w1_a", "lokr_w2_a"})) {
      multiply(size.rows, factor.rows);
    }
    if (gives_both || is_among(suffix, {"lora_down.weight", "hada_w1_b", "lokr_w1_b", "lokr_w2_b"})) {
      multiply(size.columns, factor.columns);
    }
  }
  return sizes;
}

}  // namespace lorabake::families
