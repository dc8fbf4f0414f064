#include "trainers/folder.h"

#include "base/os.h"
#include "base/paths.h"
#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"
#include "checks/downloads.h"
#include "models/file_names.h"
#include "trainers/recognition.h"

namespace lorabake::trainers {
namespace {

constexpr const char* kPeftConfig = "adapter_config.json";

// Best first, with the config that is written beside each.
constexpr std::pair<const char*, const char*> kConfigByWeights[] = {{"adapter_model.safetensors", kPeftConfig},
                                                                    {"adapter_model.bin", kPeftConfig},
                                                                    {"adapters.safetensors", kPeftConfig},
                                                                    {"lora_weights.safetensors", "lora_config.json"},
                                                                    {"lora_weights.ckpt", "lora_config.json"},
                                                                    {"pytorch_lora_weights.safetensors", ""},
                                                                    {"pytorch_lora_weights.bin", ""}};

constexpr std::array kWeightsSuffixes = {".safetensors", ".sft", ".gguf", ".pt", ".pth", ".ckpt", ".bin"};

// Sorts checkpoint-900 before checkpoint-1000.
std::vector<std::pair<size_t, std::string>> numbers_in(const std::string& name) {
  std::vector<std::pair<size_t, std::string>> numbers;
  for (const Match& match : pattern(R"(0*(\d+))").find_all(name)) numbers.emplace_back(match[1].size(), match[1]);
  return numbers;
}

std::string adapter_in(const std::string& path) {
  const Folder folder(path);
  if (const std::string name = folder.adapter(); !name.empty()) return paths::child(path, name);
  check_no_partial_download(os::path_named(path));
  Names inner;
  for (const std::string& name : folder.names()) {
    if (!paths::is_folder(folder.path_of(name))) continue;
    const Folder sub(folder.path_of(name));
    if (std::ranges::any_of(standard_adapter_names(), [&](const std::string& one) { return sub.has(one); })) {
      inner.push_back(paths::name(folder.path_of(name)));
    }
  }
  throw folder.no_adapter(inner);
}

}  // namespace

std::string config_name(const std::string& weights_name) {
  const std::string name =
      pattern(R"(^\d+_(?=adapters\.safetensors$))").replace_all(lower_case(weights_name), "");  // MLX's steps
  for (const auto& [weights, config] : kConfigByWeights) {
    if (name == weights) return config;
  }
  return "";
}

Names standard_adapter_names() {
  Names names;
  for (const auto& [weights, config] : kConfigByWeights) names.emplace_back(weights);
  return names;
}

// Other steps and containers of the adapter, and whole models.
bool is_harmless(const std::string& name) {
  return bool(
      pattern(R"((\d+_)?(adapter_model|adapters|weights|lora_weights)\.\w+|(pytorch_)?model\b.*|pytorch_model_fsdp.*)"
              R"(|consolidated.*|.*\d-of-\d.*|.*\.gguf)")
          .fullmatch(lower_case(name)));
}

Folder::Folder(const std::string& path) : Folder(path, paths::names_in(path).value_or(Names())) {
  is_on_disk_ = true;
  if (!entries_.empty()) return;
  Names known = standard_adapter_names();
  known.insert(known.end(), kAdapterConfigs.begin(), kAdapterConfigs.end());
  for (const std::string& name : known) {
    if (paths::exists(paths::child(path, name))) entries_[name] = name;
  }
}

Folder::Folder(std::string label, const Names& files) : label_(std::move(label)) {
  for (const std::string& name : files) entries_[lower_case(name)] = name;
}

Names Folder::names() const {
  Names all;
  for (const auto& [lower, name] : entries_) all.push_back(lower);
  return all;
}

std::string Folder::path_of(std::string_view lower_name) const {
  const auto found = entries_.find(lower_name);
  return found == entries_.end() ? "" : paths::child(label_, found->second);
}

Names Folder::weights_files() const {
  Names found;
  for (const auto& [lower, name] : entries_) {
    const bool is_state = starts_with_any(lower, {"training_args", "optimizer", "scheduler", "scaler", "rng_state",
                                                  "random_states", "recipe_state", "."});
    if (is_state || !ends_with_any(lower, kWeightsSuffixes) || (is_on_disk_ && paths::is_folder(path_of(lower))))
      continue;
    found.push_back(name);
  }
  return found;
}

Names Folder::candidates() const {
  Names found = weights_files();
  std::erase_if(found, [sides = Trainers::all().listed("side_files")](const std::string& name) {
    return is_among(lower_case(name), sides);
  });
  return found;
}

std::string Folder::adapter() const {
  for (const auto& [weights, config] : kConfigByWeights) {
    if (has(weights)) return entries_.find(weights)->second;
  }
  const auto is_here = [this](const char* name) { return has(name); };
  if (std::ranges::any_of(kModelConfigs, is_here) && std::ranges::none_of(kAdapterConfigs, is_here)) {
    throw Error(code::kInvalidFile, label_ + " is a whole model, not an adapter").with(remedy::kSwapInputs);
  }
  const Names found = candidates();
  if (found.size() <= 1) return found.empty() ? "" : found.front();
  throw Error(code::kInvalidFile,
              cat(label_, " holds several weights files. Give the one to merge: ", listed(found), "."));
}

Error Folder::no_adapter(const Names& inner) const {
  if (!inner.empty()) {
    return Error(code::kInvalidFile, cat(label_, " holds adapters in its subfolders (", listed(inner),
                                         "). Give one of them, such as the last: ",
                                         paths::child(label_, std::ranges::max(inner, {}, numbers_in))));
  }
  for (const auto& [weights, config] : kConfigByWeights) {
    if (has(config))
      return Error(code::kNotFound, cat(label_, " has ", config, " but no weights. Put ", weights, " beside it."));
  }
  return Error(code::kNotFound, label_ + " holds no adapter: no safetensors, GGUF or PyTorch file is in it.");
}

std::string Folder::own_config(const std::string& weights_name) const { return path_of(config_name(weights_name)); }

std::string Folder::unclaimed_config(const std::string& weights_name) const {
  const Names others = candidates();
  if (std::ranges::count(others, weights_name) != std::ssize(others)) return "";
  return path_of(kAdapterConfigs[has(kAdapterConfigs[0]) ? 0 : 1]);
}

std::string Folder::doubtful_config() const {
  const auto takes_it = [this](const auto& entry) {
    return has(entry.first) && std::string_view(entry.second) == kPeftConfig;
  };
  return std::ranges::any_of(kConfigByWeights, takes_it) ? "" : path_of(kPeftConfig);
}

std::string find_adapter_file(const std::string& path) {
  if (paths::is_folder(path)) return adapter_in(path);
  if (!os::status_by_name(os::path_named(path), os::Links::kFollow)) {
    const std::error_code cause = os::last_error();
    if (cause != std::errc::no_such_file_or_directory && cause != std::errc::not_a_directory)
      throw os::failure("read", path, cause);
    if (!path.empty()) check_no_partial_download(os::path_named(path));
    throw Error(code::kNotFound, cat("The adapter ", path, " does not exist."));
  }
  return lower_case(path).ends_with("_config.json") ? adapter_in(paths::parent(path)) : path;
}

std::string display_name(const std::string& weights) {
  if (!is_among(lower_case(paths::name(weights)), standard_adapter_names())) {
    return is_among(paths::suffix(weights), kWeightsSuffixes) ? paths::stem(weights) : paths::name(weights);
  }
  const std::string folder = paths::parent(paths::absolute(weights));
  for (const std::string& name : {cached_name(folder), paths::name(folder)}) {
    if (!name.empty()) return name;
  }
  return paths::stem(weights);
}

bool is_displaced(const std::string& weights, const Names& new_names, bool is_by_folder) {
  const Folder folder(paths::parent(weights));
  Names added = new_names;
  std::erase_if(added, [&](const std::string& name) { return folder.has(lower_case(name)); });
  const Folder additions("", added);
  const std::string own = lower_case(paths::name(weights));
  const Names standard = standard_adapter_names();
  if (const auto place = std::ranges::find(standard, own); place != standard.end()) {
    return is_by_folder &&
           std::any_of(standard.begin(), place, [&](const std::string& name) { return additions.has(name); });
  }
  return (is_by_folder || folder.own_config(own).empty()) && !additions.weights_files().empty();
}

}  // namespace lorabake::trainers
