#include "plan/declared_base.h"

#include <set>

#include "base/paths.h"
#include "base/pattern.h"
#include "base/text.h"

namespace lorabake {
namespace {

constexpr const char* kStorageWords =
    R"((?<![a-z0-9])(\d+-of-\d+|[it]?q\d(_[a-z0-9]{1,3}){0,2}|(b|nv|mx)?(fp?|float|int|nf)\d+|\d+-?(bits?|bpw)|w\d+a\d+)"
    R"(|g\d+|gguf|safetensors|hf|bnb|awq|gptq|exl\d|mlx|dwq|ud|i1|imat(rix)?|dynamic|quantized|sharded|merged|unsloth)"
    R"(|meta|google|microsoft|mistralai|nvidia|openai|huggingfacetb|ibm|ai)(?![a-z0-9]))";

struct BaseName {
  explicit BaseName(const std::string& given) {
    constexpr size_t kLongest = 400;
    written = given.substr(given.size() - std::min(given.size(), kLongest));
    std::string path = replaced(written, "\\", "/");
    path.erase(path.find_last_not_of('/') + 1);
    const Match cached = pattern("models--[^/]+?--([^/]+)").search(path);
    const std::string last = cached ? std::string(cached[1]) : path.substr(path.rfind('/') + 1);
    const std::string plain = pattern(kStorageWords).replace_all(lower_case(last), " ");
    for (const Match& word : pattern(R"(\d+(?:\.\d+)*(?:[bm](?![a-z]))?|[a-z]+)").find_all(plain)) {
      words.emplace(word[0] == "it" ? "instruct" : word[0]);
      has_size |= bool(pattern(R"([\d.]+[bm])").fullmatch(word[0]));
    }
    is_published = cached || !holds(path, "/") || pattern(R"(\w[\w.-]*/\w[\w.-]*)").fullmatch(path);
  }

  std::string written;
  std::set<std::string> words;
  bool has_size = false;
  bool is_published = false;  // as opposed to a path that its user chose
};

std::vector<BaseName> names_given_to(const ModelView& view) {
  std::vector<BaseName> names;
  for (const Value* recorded : {&view.metadata["general.name"], &view.config["_name_or_path"]}) {
    if (recorded->as<std::string>() != nullptr) names.emplace_back(recorded->text());
  }
  if (view.format == ModelFormat::kMemory) return names;
  const BaseName own(paths::absolute(view.label));
  const BaseName folder(paths::absolute(paths::parent(paths::absolute(view.label))));
  names.push_back(folder.has_size && !own.has_size && !view.is_folder ? folder : own);
  return names;
}

bool contradict(const BaseName& first, const BaseName& second) {
  const bool share_family = std::ranges::any_of(first.words, [&](const std::string& word) {
    return word.size() > 2 && word[0] >= 'a' && second.words.contains(word) &&
           !is_among(word, {"instruct", "chat", "base", "model"});
  });
  const bool have_sizes = first.has_size && second.has_size;
  if (!first.is_published || !second.is_published) return share_family && have_sizes;
  const bool are_whole =
      first.has_size == second.has_size && std::min(first.words.size(), second.words.size()) > 2;  // not "LLaMA"
  return have_sizes || (share_family && are_whole);
}

}  // namespace

Warnings other_base_warnings(const OpenedAdapter& adapter, const Views& views) {
  const auto view = std::ranges::find(views, role::kMain, &ModelView::role);
  if (adapter.declared_base.empty() || view == views.end()) return {};
  const BaseName declared(adapter.declared_base);
  const std::vector<BaseName> given = names_given_to(*view);
  const auto other = std::ranges::find_if(given, [&](const BaseName& name) { return contradict(name, declared); });
  if (other == given.end() || std::ranges::count(given, declared.words, &BaseName::words) > 0) return {};
  return {Warning(cat(adapter.name, " was made for ", declared.written, ", but the model is ", other->written,
                      ". Unless these are one model under two names, the result is not the model that was trained."))};
}

}  // namespace lorabake
