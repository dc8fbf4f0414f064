#include "families/language/language.h"

#include "families/direct.h"
#include "families/language/architecture.h"
#include "families/language/checkpoint.h"
#include "families/language/gguf_model.h"
#include "families/language/towers.h"

namespace lorabake::families {
namespace {

Component absent_half(const char* name, const char* role, const Names& roots) {
  Names starts;
  for (const std::string& root : roots) append(starts, {root, "model." + root});
  return absent_component(name, role, wrapped(starts));
}

// The half of a multimodal GGUF that was not given. llama.cpp keeps towers apart, and an adapter can span both.
std::vector<Component> absent_halves(const ModelView& view) {
  const std::string name = view.llama_cpp_architecture();
  if (name == kMmprojArchitecture) {
    return {absent_half("language model", role::kMain, Row("language", "language roots").names())};
  }
  if (!Row::find("architecture", name) && !Row::find("ollama", name)) return {};
  Names roots = Row("language", "tower roots").names();
  if (!has_inner_tower(view)) return {absent_half("vision or audio tower", role::kMmproj, roots)};
  std::erase_if(roots, [](const std::string& root) { return !holds(root, "audio"); });
  return {absent_half("audio tower", role::kMmproj, roots)};
}

}  // namespace

ModelLayout language_layout(const std::vector<const ModelView*>& views, const Hints& hints) {
  std::vector<ModelLayout> layouts;
  for (const ModelView* view : views) {
    const std::string name = view->llama_cpp_architecture();
    layouts.push_back(name.empty() ? checkpoint_layout(*view, hints) : gguf_layout(*view, name, hints));
  }
  std::ranges::stable_sort(layouts, {}, [](const ModelLayout& one) { return one.architecture == kMmprojArchitecture; });
  ModelLayout all = std::move(layouts.front());
  for (size_t other = 1; other < layouts.size(); ++other) {
    append(all.components, std::move(layouts[other].components));
    append(all.ties, layouts[other].ties);
    if (!all.mismatch_advice) all.mismatch_advice = layouts[other].mismatch_advice;
  }
  if (views.size() == 1) append(all.components, absent_halves(*views.front()));
  return all;
}

std::string language_adapter_family(const Shapes& shapes) {
  // The first whose expression some key holds.
  constexpr std::pair<const char*, const char*> kSigns[] = {
      {"VoxCPM", R"(^(base_lm|residual_lm|feat_decoder)\.)"},
      {"llama.cpp model", R"(^(\w+\.)?blk\.\d)"},
      {"Donut", R"(decoder\.model\.decoder\.layers\.|encoder\.encoder\.layers\.\d+\.blocks\.)"},
      {"vision-language model", R"((^|\.)(language_model|vision_tower|visual)\.)"},
      {"T5", R"(\.block\.\d+\.layer\.\d)"},
      {"BERT", R"(encoder\.layer\.\d+\.(attention|intermediate|output)\.)"},
      {"language model", R"((^|\.)(h|layers)\.\d+\.(self_attn|self_attention|linear_attn|attn|mlp)\.)"},
  };
  const Hints keys(shapes);
  for (const auto& [family, sign] : kSigns) {
    if (!shapes.empty() && keys.may_reach(sign)) return family;
  }
  return "";
}

}  // namespace lorabake::families
