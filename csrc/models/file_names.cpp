#include "models/file_names.h"

#include <set>

#include "base/paths.h"
#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"

namespace lorabake {

std::optional<ShardNames> ShardNames::parse(std::string_view name) {
  const Match match = pattern(R"((.*)-(\d{5})-of-(\d{5})(\.[^/]+|))").fullmatch(name);
  if (!match || match[2] == "00000" || match[2] > match[3]) return std::nullopt;
  return ShardNames{std::string(match[1]), std::stoi(std::string(match[3])), std::string(match[4])};
}

std::string ShardNames::name(int64_t number) const {
  const auto padded = [](int64_t value) { return std::to_string(100'000 + value).substr(1); };
  return cat(prefix, "-", padded(number), "-of-", padded(length), suffix);
}

Names ShardNames::names() const {
  Names all;
  for (int64_t number = 1; number <= length; ++number) all.push_back(name(number));
  return all;
}

Names models_among(const Names& entries) {
  for (const char* standard : kStandardWeights) {
    if (is_among(standard, entries)) return {standard};
  }
  for (const char* suffix : {kIndexSuffix, ".safetensors", ".gguf"}) {
    std::set<std::string> found;
    for (const std::string& name : entries) {
      if (starts_with_any(name, {".", "audiovae."}) || !lower_case(name).ends_with(suffix)) continue;
      const std::optional<ShardNames> series = ShardNames::parse(name);
      found.insert(series ? series->name(1) : name);
    }
    if (!found.empty()) return {found.begin(), found.end()};
  }
  return {};
}

std::string model_among(const std::string& folder, const Names& entries) {
  const Names found = models_among(entries);
  if (found.size() > 1) {
    throw Error(code::kInvalidFile, cat(folder, " holds several models (", listed(found), "). Name one of them."));
  }
  const auto is_pytorch = [](const std::string& name) {
    return starts_with_any(name, {"pytorch_model", "diffusion_pytorch_model"});
  };
  if (found.empty() && std::ranges::any_of(entries, is_pytorch)) {
    throw Error(code::kUnsupported,
                cat(folder,
                    " has its weights in PyTorch's format only. Load the model and save it again with "
                    "`save_pretrained`, which writes safetensors."));
  }
  return found.empty() ? "" : found.front();
}

bool would_open_otherwise(const std::string& folder, const Names& new_names) {
  const auto found_among = [](Names names) {
    std::ranges::transform(names, names.begin(), lower_case);  // some file systems ignore the case
    return models_among(names);
  };
  Names names = paths::names_in(folder).value_or(Names());
  const Names before = found_among(names);
  append(names, new_names);
  return found_among(names) != before;
}

Error no_model(const std::string& folder, const Names& entries) {
  std::string last;
  for (const std::string& name : entries) {
    const bool is_later = std::pair(name.size(), name) > std::pair(last.size(), last);
    if (is_later && pattern(R"(checkpoint-\d+)").fullmatch(name)) last = name;
  }
  if (last.empty()) return Error(code::kNotFound, cat(folder, " holds no safetensors or GGUF model."));
  return Error(code::kInvalidFile,
               cat(folder, " holds a trainer's checkpoints, and no model of its own. Give one, such as the last: ",
                   paths::child(folder, last)));
}

std::string cached_name(const std::string& folder) {
  const std::string whole = paths::absolute(folder);
  const Match match = pattern("/models--(?:[^/]*?--)?([^/]*)/(?:snapshots|lorabake)/[^/]+$").search(whole);
  return match ? std::string(match[1]) : "";
}

std::string model_name(const std::string& path) {
  const std::string whole = paths::absolute(path);
  if (const std::optional<ShardNames> series = ShardNames::parse(paths::name(whole))) return series->prefix;
  if (std::string cached = cached_name(whole); !cached.empty()) return cached;
  return is_among(paths::suffix(whole), {".gguf", ".safetensors", ".sft"}) ? paths::stem(whole) : paths::name(whole);
}

}  // namespace lorabake
