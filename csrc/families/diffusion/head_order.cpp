#include "families/diffusion/head_order.h"

#include "families/targets.h"

namespace lorabake::families {
namespace {

std::string fused_ending(const Row& rule) { return cat(".", rule["stacked"].text(), ".weight"); }

bool has_fused_attention(const Part& part) {
  const Row rule = part.family["head_order"];
  if (!rule) return false;
  return part.shapes.any_name(
      [ending = fused_ending(rule)](const std::string& name) { return name.ends_with(ending); });
}

bool is_stored_by_head(const Part& part, const ModelView& view) {
  return has_fused_attention(part) &&
         view.config["_class_name"].text() == part.family["head_order"]["by_head_class"].text();
}

// For each row in the order of heads, its place when stacked. Null if the rows are not whole heads.
Order stacked_rows(int64_t rows, int64_t head) {
  constexpr int64_t kMostRows = 1 << 18;  // an order lists each row, and a small file can claim any number
  if (head == 0 || rows == 0 || rows % (3 * head) != 0 || rows > kMostRows) return nullptr;
  Indices order(rows);
  for (int64_t row = 0; row < rows; ++row)
    order[row] = row / head % 3 * (rows / 3) + row / (3 * head) * head + row % head;
  return pooled(std::move(order));
}

Target in_head_order(const Target& target, const Part& part, const ModelView& view, int64_t head) {
  const Placement& placement = target.placements.front();
  const Shape shape = part.shapes.get(placement.tensor.substr(part.prefix.size()));
  const Order order = target.placements.size() == 1 ? stacked_rows(shape.empty() ? 0 : shape[0], head) : nullptr;
  if (!order) {
    throw Error(code::kInvalidFile,
                cat(placement.tensor, " of ", view.label, " is ", shape_text(shape),
                    ", which is not q, k and v for heads of ", std::to_string(head), ". Download the model again."));
  }
  Target moved = *take_rows(take_rows(whole(placement.tensor, shape), inverse(order)), placement.rows.stored);
  moved.names = target.names;
  return moved;
}

}  // namespace

std::vector<Target> in_both_orders(std::vector<Target> targets, const Part& part, const ModelView& view,
                                   const Hints& hints) {
  const Row rule = part.family["head_order"];
  if (!rule) return targets;
  const std::string ending = fused_ending(rule);
  const bool is_by_head = is_stored_by_head(part, view);
  const bool adapter_may_be_by_head = hints.may_reach(rule["by_head"].text());
  const auto norm = std::ranges::find_if(part.shapes, [norms = rule["head_norms"].names()](const auto& entry) {
    return ends_with_any(entry.first, norms);
  });
  const int64_t head = norm != part.shapes.end() ? element_count(norm->second) : rule["head_size"].integer();
  std::vector<Target> all;
  for (Target& target : targets) {
    if (is_by_head && target.placements.front().tensor.ends_with(ending))
      target = in_head_order(target, part, view, head);
    all.push_back(target);
    Names paths;
    for (const std::string& name : target.names) {
      if (name.ends_with(ending)) paths.push_back(without_suffix(name, ending));
    }
    if (paths.empty()) continue;
    const auto names_with = [&](const char* field) {
      return combined(paths, {cat(".", rule[field].text(), ".weight")});
    };
    if (const Order order = adapter_may_be_by_head ? stacked_rows(target.shape.rows, head) : nullptr) {
      all.emplace_back(*take_rows(std::make_shared<Target>(target), order)).names = names_with("by_head");
    }
    if (hints.are_mapped()) continue;  // a name map gives the next name to one of the other two
    all.emplace_back(target).names = names_with("unknown");
    all.back().refusal = rule["refusal"].text();
  }
  return all;
}

bool is_order_assumed(const ModelView& view) {
  return !view.is_gguf() && std::ranges::any_of(find_parts(view).parts, [&](const Part& part) {
    if (!has_fused_attention(part) || is_stored_by_head(part, view)) return false;
    const Names signs = part.family["head_order"]["stacked_signs"].names();
    return !part.shapes.any_name([&](const std::string& name) { return ends_with_any(name, signs); });
  });
}

void check_order_needs_no_config(const ModelView& view) {
  if (!view.config.contains("_class_name")) return;
  for (const Part& part : find_parts(view).parts) {
    if (!is_stored_by_head(part, view)) continue;
    throw Error(code::kUnsupported,
                cat(view.label, " has its attention head by head, which only its config shows, and a single file of ",
                    part.family["name"].text(),
                    " is read as all q, all k, all v. Give a folder as the output, in types that safetensors holds, or "
                    "merge into ComfyUI's file."));
  }
}

}  // namespace lorabake::families
