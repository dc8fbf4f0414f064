#include "families/language/experts.h"

#include "base/pattern.h"
#include "families/language/orders.h"

namespace lorabake::families {
namespace {

constexpr const char* kFusedGateUp = "experts.gate_up_proj";
constexpr const char* kFusedDown = "experts.down_proj";
constexpr const char* kAlternating =
    "this checkpoint alternates the gate and up rows of its experts, so only an adapter for experts.gate_up_proj as a "
    "whole can be merged. Merge this one into the model's GGUF";
constexpr const char* kMayNotAlternate =
    "this model alternates the gate and up rows of its experts, and a trainer that saves them under this name may not. "
    "Merge it with the program that trained it";

struct ExpertPart {
  std::string name;
  std::string in_mixtral;
  Targets experts = {};

  Names stack_names() const {
    Names names = {cat("switch_mlp.", name, ".weight"), cat("experts.", name, ".weight"), "experts." + name,
                   cat("experts.switch_glu.", name, ".weight")};
    if (name == "down_proj") names.emplace_back("output_linear.weight");
    return names;
  }
};

// The experts of one layer, whose names start with `parent`.
class ExpertLayer {
 public:
  ExpertLayer(const Parameters& parameters, std::string parent, bool is_alternating)
      : parameters_(parameters), parent_(std::move(parent)), is_alternating_(is_alternating) {
    for (ExpertPart& part : parts_) {
      const TargetPtr stacked = first_stack(part.stack_names());
      part.experts = stacked ? unstack(stacked) : separate(part.name);
      if (part.experts.empty()) part.experts = separate(part.in_mixtral);
    }
    const Targets paired = separate("gate_up_proj");
    gate_up_ = paired.empty() ? first_stack({kFusedGateUp, "experts.gate_up_proj.weight", "input_linear.weight"})
                              : stack(paired);
    if (gate_up_ && shape_of(gate_up_)[1] % 2 == 0) {
      cut_gate_up();
    } else if (!gates().empty() && gates().size() == ups().size() && shape_of(gates()[0]) == shape_of(ups()[0])) {
      fuse_gate_up();
    }
  }

  Named spellings(bool with_separate, bool with_paired) const {
    Named named;
    const auto add_list = [&](const std::string& before, const std::string& after, const Targets& experts) {
      for (size_t index = 0; index < experts.size(); ++index) {
        named.emplace_back(cat(parent_, "experts.", before, std::to_string(index), after, ".weight"), experts[index]);
      }
    };
    if (gate_up_) named = {{parent_ + kFusedGateUp, gate_up_}, {parent_ + "input_linear.weight", gate_up_}};
    if (gate_up_ && with_paired) {
      add_list("", ".gate_up_proj", unstack(is_alternating_ ? refused(gate_up_, kMayNotAlternate) : gate_up_));
      if (is_alternating_) {  // Unsloth's lists for gpt-oss, whose rows are in the checkpoint's order
        add_list("gate_up_projs.", "", unstack(gate_up_));
        add_list("down_projs.", "", parts_[2].experts);
      }
    }
    for (const ExpertPart& part : parts_) {
      if (part.experts.empty()) continue;
      const TargetPtr stacked = stack(part.experts);
      for (const std::string& name : part.stack_names()) named.emplace_back(parent_ + name, stacked);
      if (with_separate) add_list("", "." + part.name, part.experts);
      // Only Mixtral and its kin use the numbered names, and they alone use this parent.
      if (with_separate && parent_.ends_with("block_sparse_moe.")) add_list("", "." + part.in_mixtral, part.experts);
    }
    return named;
  }

 private:
  Targets& gates() { return parts_[0].experts; }
  Targets& ups() { return parts_[1].experts; }

  TargetPtr first_stack(const Names& names) const {
    for (const std::string& name : names) {
      if (TargetPtr target = parameters_.get(parent_ + name); target && is_stack(target)) return target;
    }
    return nullptr;
  }

  // Each expert's matrix of this name, if they are all alike.
  Targets separate(const std::string& name) const {
    Targets experts;
    while (TargetPtr next =
               parameters_.get(cat(parent_, "experts.", std::to_string(experts.size()), ".", name, ".weight"))) {
      if (axes_of(next) != 2 || (!experts.empty() && shape_of(next) != shape_of(experts[0]))) return {};
      experts.push_back(std::move(next));
    }
    return experts;
  }

  void cut_gate_up() {
    const int64_t half = shape_of(gate_up_)[1] / 2;
    std::vector<Targets> by_expert;
    // Every second row is no rectangle, and a placement for each row would be millions.
    for (const TargetPtr& expert : unstack(is_alternating_ ? refused(gate_up_, kAlternating) : gate_up_)) {
      by_expert.push_back(split(expert, {half, half}));
    }
    const std::vector<Targets> halves = zipped(by_expert);
    if (gates().empty()) gates() = halves[0];
    if (ups().empty()) ups() = halves[1];
  }

  void fuse_gate_up() {
    const int64_t rows = 2 * row_count(gates()[0]);
    const Order order = is_alternating_ && rows > 0 ? inverse(evens_then_odds(rows)) : nullptr;
    Targets experts;
    for (const Targets& pair : zipped({gates(), ups()})) {
      experts.push_back(order ? take_rows(concatenate(pair), order) : concatenate(pair));
    }
    gate_up_ = stack(experts);
  }

  const Parameters& parameters_;
  std::string parent_;
  bool is_alternating_;
  std::array<ExpertPart, 3> parts_ = {{{"gate_proj", "w1"}, {"up_proj", "w3"}, {"down_proj", "w2"}}};
  TargetPtr gate_up_;
};

}  // namespace

std::optional<bool> are_experts_transposed(const Parameters& parameters) {
  for (const auto& [name, gate_up] : parameters) {
    if (!is_stack(gate_up) || !name.ends_with(kFusedGateUp)) continue;
    const TargetPtr down = parameters.get(without_suffix(name, kFusedGateUp) + kFusedDown);
    if (down && is_stack(down)) return shape_of(gate_up)[2] == 2 * shape_of(down)[1];
  }
  return std::nullopt;
}

void transpose_stacks(Parameters& parameters) {
  for (auto& [name, target] : parameters) {
    if (!is_stack(target)) continue;
    Targets experts = unstack(target);
    for (TargetPtr& expert : experts) expert = transpose(expert);
    target = stack(experts);
  }
}

void add_experts(Parameters& parameters, const Hints& hints, bool is_alternating) {
  if (!hints.may_reach("(?<!shared_)experts|switch_mlp|_exps|put_linear")) return;
  const bool with_separate = hints.may_reach(R"(experts[._]\d)");
  // Only for an adapter that has them, since they would put the largest models' layout files over their limit.
  const bool with_paired =
      !hints.shapes().empty() && hints.may_reach(R"(experts[._](\d+[._]gate_up_proj|(gate_up|down)_projs))");
  const Pattern& layer = pattern(R"((|.*?\.)(?:experts|switch_mlp|input_linear|output_linear)\.)");
  Names parents;
  for (const auto& [name, target] : parameters) {
    if (!is_stack(target) && !holds(name, "experts.0.")) continue;
    if (const Match match = layer.match(name)) parents.emplace_back(match[1]);
  }
  for (const std::string& parent : distinct(parents)) {
    add_aliases(parameters, ExpertLayer(parameters, parent, is_alternating).spellings(with_separate, with_paired));
  }
}

}  // namespace lorabake::families
