#include "families/direct.h"

#include "base/pattern.h"
#include "checks/adapter_scales.h"

namespace lorabake::families {

const Names& trunk_roots() {
  static const Names roots = {"model.language_model.model.",
                              "model.language_model.",
                              "language_model.model.",
                              "model.text_model.",
                              "language_model.",
                              "transformer.",
                              "distilbert.",
                              "gpt_neox.",
                              "roberta.",
                              "model.",
                              "bert."};
  return roots;
}

std::string without_root(const std::string& name) {
  for (const std::string& root : trunk_roots()) {
    if (name.starts_with(root)) return name.substr(root.size());
  }
  return name;
}

Names wrapped(const Names& roots) {
  Names prefixes;
  for (const std::string& root : roots) append(prefixes, {root, cat(kPeftPrefix, root)});
  return prefixes;
}

Parameters own_parameters(const ModelView& view) {
  const Pattern& stack_name =
      pattern(R"((^|\.)(experts|switch_mlp|input_linear|output_linear)\.|(_exps|attn_[kv]_b)\.weight$)");
  Parameters parameters;
  for (const auto& [name, shape] : view.original_shapes()) {
    parameters.add(name, whole(name, shape, can_be_stack(shape) && stack_name.search(name)));
  }
  return parameters;
}

Component whole_component(const ModelView& view, const Parameters& parameters, Names roots) {
  Names prefixes(kDirectPrefixes.begin(), kDirectPrefixes.end());
  roots.insert(roots.begin(), "");
  append(prefixes, wrapped(roots));
  // Shortest first, so that a tensor's own name is tried before a shortened one.
  std::ranges::stable_sort(prefixes, {}, &std::string::size);
  return {view.role, view.role, distinct(prefixes), named_targets(parameters), {}};
}

}  // namespace lorabake::families
